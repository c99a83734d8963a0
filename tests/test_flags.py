"""The flags, from the environment and from Python."""

import importlib.util
import itertools
import os

import pytest

import nbops
from nbops.errors import NbopsWarning

SWITCHES = ["FLAGS_prim_all", "FLAGS_prim_forward", "FLAGS_prim_backward"]


@pytest.fixture
def start(monkeypatch):
    """Load the module afresh under the given variables, as a new process would."""

    def load(**variables):
        monkeypatch.setattr(os, "environ", variables)
        module = importlib.util.module_from_spec(nbops.flags.__spec__)
        nbops.flags.__spec__.loader.exec_module(module)
        monkeypatch.undo()
        module.known_ops = nbops.flags.known_ops
        return module

    return load


def test_the_truth_table_of_the_environment(start):
    for texts in itertools.product(["", "0", "True"], repeat=3):
        both, forward, backward = texts
        forward, backward = (forward or both) == "True", (backward or both) == "True"
        flags = start(**dict(zip(SWITCHES, texts, strict=True)))
        assert list(flags.get_flags(SWITCHES).values()) == [forward and backward, forward, backward]


def test_python_beats_the_environment_and_the_last_write_wins(start):
    flags = start(FLAGS_prim_forward="on", FLAGS_prim_backward="off")
    flags.set_flags({"prim_all": False})
    assert not flags.value("prim_forward")
    flags.set_flags({"prim_all": True, "FLAGS_prim_backward": False})
    assert list(flags.get_flags(SWITCHES).values()) == [False, True, False]
    flags.set_flags({"prim_forward": False, "prim_all": True})
    assert flags.get_flags("prim_all") == {"prim_all": True}


def test_what_is_on_by_default(start):
    assert {name for name, on in start().get_flags().items() if on} == {
        "FLAGS_search_budget",
        "FLAGS_allow_winograd",
    }


@pytest.mark.parametrize("names", ["pd_op.gelu ; relu", "gelu,relu,", ["pd_op.gelu", "relu"]])
def test_lists(names):
    with nbops.flags_guard({"prim_forward_blacklist": names}):
        assert nbops.flags.value("prim_forward_blacklist") == ("gelu", "relu")


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("FLAGS_prim_foward", True, "did you mean 'FLAGS_prim_forward'"),
        ("prim_forward", 2, "expected true or false"),
        ("prim_forward_blacklist", "gelu;softmx", "did you mean 'softmax'"),
        ("prim_forward_blacklist", "tanh_grad", "backward op"),
        ("prim_backward_blacklist", "tanh", "did you mean 'tanh_grad'"),
        ("prim_backward_blacklist", [1], "as strings"),
        ("search_budget", -1, "0 or more"),
        ("num_threads", 1.5, "FLAGS_num_threads"),
        ("cache_dir", 3, "FLAGS_cache_dir"),
    ],
)
def test_a_fault_from_python_is_an_error_and_sets_nothing(flag, value, message):
    before = nbops.get_flags()
    with pytest.raises((ValueError, TypeError), match=message):
        nbops.set_flags({"prim_check_ops": True, flag: value})
    assert nbops.get_flags() == before


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("FLAGS_prim_al", "1", "did you mean 'FLAGS_prim_all'"),
        ("FLAGS_prim_all", "2", "ignored"),
        ("FLAGS_prim_backward_blacklist", "exp_grad;tanh_gard", "did you mean 'tanh_grad'"),
    ],
)
def test_a_fault_in_the_environment_is_a_warning(start, variable, text, message):
    with pytest.warns(NbopsWarning, match=message):
        assert not start(**{variable: text}).get_flags()["FLAGS_prim_all"]


@pytest.mark.filterwarnings("error")
def test_other_programs_flags_are_left_alone(start):
    assert not start(FLAGS_cudnn_deterministic="1", FLAGS_prim_enable_dynamic="1").value("prim_all")


def test_the_guard_restores_and_caches_can_tell():
    before, generation = nbops.get_flags(), nbops.flags.generation()
    with pytest.raises(KeyError), nbops.flags_guard({"prim_all": True, "num_threads": 3}):
        assert nbops.flags.generation() != generation
        raise KeyError
    assert nbops.get_flags() == before

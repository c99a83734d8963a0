"""Whatever a traced function reads may be replaced, and what it does not read costs no trace."""

import collections
import dataclasses
import functools
import operator
import sys
import threading
import types
import weakref
from contextvars import ContextVar

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import nn, ops, to_static
from nbops.compiler import links
from nbops.errors import NbopsWarning

X = np.arange(1.0, 4)
WAYS = {}


def way(function):
    """``function(value)`` gives a function that reads the value, and one that replaces it."""
    WAYS[function.__name__] = function


def setter(holder, name="w"):
    return functools.partial(setattr, holder, name)


@way
def class_attribute(value):
    class Config:
        w = value

    return lambda: Config.w, setter(Config)


@way
def base_class_through_an_instance(value):
    base = type("Base", (), {"w": value})
    instance = type("Derived", (base,), {})()
    return lambda: instance.w, setter(base)


@way
def instance_hiding_its_class(value):
    instance = type("Config", (), {"w": value})()
    return lambda: instance.w, setter(instance)


@way
def subclass_hiding_its_base(value):
    derived = type("Derived", (type("Base", (), {"w": value}),), {})
    return lambda: derived.w, setter(derived)


@way
def module_in_a_package(value):
    package = types.ModuleType("project")
    package.config = types.ModuleType("project.config")
    package.config.w = value
    return lambda: package.config.w, setter(package.config)


@way
def global_of_a_function_in_a_module(value):
    module = types.ModuleType("helpers")
    exec("def read():\n    return w", vars(module))
    module.w = value
    return lambda: module.read(), setter(module)


@way
def import_inside_the_function(value):
    def read():
        from tests.compiler.test_guards import IMPORTED

        return IMPORTED

    (replace := setter(sys.modules[__name__], "IMPORTED"))(value)
    return read, replace


@way
def inherited_private_slot_behind_a_property(value):
    class Base:
        __slots__ = ("__w",)

        def replace(self, new):
            self.__w = new

        @property
        def weight(self):
            return self.__w

    instance = type("Derived", (Base,), {"__slots__": ()})()
    instance.replace(value)
    return lambda: instance.weight, instance.replace


@way
def dataclass_with_slots_read_whole(value):
    instance = dataclasses.make_dataclass("Config", ["w"], slots=True)(value)
    return lambda: sum(getattr(instance, x.name) for x in dataclasses.fields(instance)), setter(
        instance
    )


@way
def methods_of_each_kind(value):
    class Base:
        w = value

        @staticmethod
        def innermost():
            return Base.w

        @classmethod
        def inner(cls):
            return cls.innermost()

        def __call__(self):
            return self.inner()

    class Derived(Base):
        def __call__(self):
            return super().__call__()

    return Derived(), setter(Base)


@way
def computed_name(value):
    holder, index = types.SimpleNamespace(w1=value), 1
    return lambda: getattr(holder, f"w{index}"), setter(holder, "w1")


@way
def attribute_that_was_absent(value):
    holder = types.SimpleNamespace()
    return lambda: getattr(holder, "w", value), setter(holder)


@way
def dict_with_attribute_syntax(value):
    holder = type("Config", (dict,), {"__getattr__": dict.__getitem__})(size=value)
    return lambda: holder.size, functools.partial(operator.setitem, holder, "size")


@way
def default_argument(value):
    holder = {"w": value}
    return lambda config=holder: config["w"], functools.partial(operator.setitem, holder, "w")


@way
def end_of_a_long_list(value):
    holder = [0] * 6000 + [value]
    return lambda: holder[-1], holder.append


@way
def all_of_a_deque(value):
    holder = collections.deque([value])
    return lambda: sum(holder), holder.append


@way
def thread_local(value):
    holder = threading.local()
    holder.w = value
    return lambda: holder.w, setter(holder)


@way
def context_variable(value):
    holder = ContextVar("w", default=value)
    return lambda: holder.get(), holder.set


@way
def weak_reference(value):
    holder = type("Config", (), {"w": value})
    reference = weakref.ref(holder)
    return lambda: reference().w, setter(holder)


@way
def result_of_a_cached_function(value):
    config = functools.lru_cache(lambda: types.SimpleNamespace(w=value))
    return lambda: config().w, lambda new: setattr(config(), "w", new)


@way
def constructor(value):
    class Layer:
        w = value

        def __init__(self):
            self.weight = Layer.w

    return lambda: Layer().weight, setter(Layer)


@way
def inside_other_transforms(value):
    holder = types.SimpleNamespace(w=value)
    slope = to_static(nbops.grad(functools.partial(lambda x: x * holder.w)))
    return lambda: slope(nbops.tensor(1.0)), setter(holder)


@pytest.mark.parametrize("kind", [nbops.tensor, float, int, np.float32, np.array])
@pytest.mark.parametrize("name", WAYS)
def test_a_replaced_value_is_seen(name, kind):
    read, replace = WAYS[name](kind(2.0))
    traces = []

    def f(x):
        traces.append(x)
        return x * read()

    static = to_static(f)
    assert_array_equal(static(X), 2 * X)
    assert_array_equal(static(X), 2 * X)
    assert len(traces) == 1
    replace(kind(5.0))
    assert_array_equal(static(X), X * (7 if name == "all_of_a_deque" else 5))


def test_a_tensor_is_found_by_a_way_that_no_code_shows():
    holder, read = types.SimpleNamespace(w=nbops.tensor(2.0)), operator.attrgetter("w")
    static = to_static(lambda x: x * read(holder))
    static(X)
    holder.w = nbops.tensor(5.0)
    assert_array_equal(static(X), 5 * X)


def test_functions_strings_zeros_and_elements_are_seen():
    config = types.SimpleNamespace(act=np.tanh, mode="sum", zero=0.0, table=np.ones(2))

    def f(x):
        y = config.act(x) * config.table[1] + ops.tanh(x / config.zero)
        return y.sum() if config.mode == "sum" else y.max()

    static = to_static(f)
    for change in ({}, {"act": np.exp}, {"mode": "max"}, {"zero": -0.0}):
        vars(config).update(change)
        with np.errstate(divide="ignore"):
            assert_allclose(static(X), f(X))
            config.table[1] += 1
            assert_allclose(static(X), f(X))


def test_a_number_that_the_function_steps_is_new_in_each_call():
    step = 0

    @to_static
    def f(x):
        nonlocal step
        step += 1
        return x * step

    assert [f(X).tolist()[0] for _ in range(3)] == [1, 2, 3]


def test_a_captured_gradient_is_seen():
    w = nbops.tensor(X, requires_grad=True)
    descend = to_static(lambda rate: w - rate * w.grad)
    for scale in (1, 2):
        w.grad = scale * X
        assert_array_equal(descend(1.0).numpy(), X - scale * X)


def test_a_model_that_is_changed_or_moved_is_seen():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU())
    static, x = to_static(model), np.ones((1, 4, 4, 1), np.float32)
    for change in (
        lambda: None,
        lambda: setattr(model[0], "stride", 2),
        lambda: setattr(model, "2", nn.Conv2d(1, 3, 1)),
        lambda: model.to(dtype="float64"),
    ):
        change()
        assert_array_equal(static(x).numpy(), model(x).numpy(), strict=True)
    layer = nn.Linear(1, 1)
    shifted = to_static(lambda: layer.bias + 1)
    assert shifted().device == "cpu"
    layer.to("emulator")
    assert shifted().device == "emulator"


def test_what_is_not_read_costs_no_trace():
    class Trainer(nn.Module):
        traces = 0

        def __init__(self):
            self.layer = nn.Linear(3, 2)
            self.steps, self.history, self.kept = 0, [], [None]

        def forward(self, x):
            Trainer.traces += 1
            self.kept = [0]
            return ops.mean(self.layer(x)) * state["scale"] / len(data) / data.shape[1]

    state, data, trainer = {"scale": 2, "step": 0}, np.ones((5, 2)), Trainer()
    static = to_static(trainer)
    for step in range(6):
        static(np.ones((1 + step % 2, 3), np.float32))
        trainer.history.append(step)
        trainer.steps = trainer.mean = state["step"] = data[0] = step + 1
    assert Trainer.traces == 2


def test_reading_attributes_by_reflection_costs_no_trace():
    class Layer:
        traces, scale = 0, 2.0

        @to_static
        def apply(self, x):
            Layer.traces += 1
            return x * getattr(self, "scale", 1)

    layer = Layer()
    for size in (1, 2, 1, 2):
        assert_array_equal(layer.apply(X[:size]), 2 * X[:size])
    assert Layer.traces == 2


def test_too_much_to_watch_is_a_warning(monkeypatch):
    monkeypatch.setattr(links, "_MOST_LINKS", 50)
    numbers = list(range(100))
    with pytest.warns(NbopsWarning, match="too many objects"):
        to_static(lambda x: x * sum(numbers))(X)

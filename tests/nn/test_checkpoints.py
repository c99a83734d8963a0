"""Files that PyTorch can read and write, and files that are damaged or something else."""

import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from nbops import nn
from tests.nn import torch_resnet


def small(classes=5, depths=(1, 1), rng=0):
    return nn.ResNet(depths, classes, width=4, rng=rng)


def contents(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


@pytest.fixture
def path(tmp_path):
    small().save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_file_or_its_folder_restores_the_model(path):
    for source in (path, str(path), path.parent):
        model = small(rng=1).load(source)
        np.testing.assert_equal(contents(model), contents(small()))
        assert model.conv1.weight.numpy().transpose(0, 2, 3, 1).flags.c_contiguous
        assert model.conv1.weight.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_to_pytorch_and_back(path, dtype):
    reference = torch_resnet.ResNet((1, 1), 5, width=4)
    reference.load_state_dict(safetensors.torch.load_file(path))
    np.testing.assert_equal(reference.conv1.weight.detach().numpy(), small().conv1.weight.numpy())
    safetensors.torch.save_file(reference.to(dtype).state_dict(), path)
    for name, found in contents(small(rng=1).load(path)).items():
        assert found.dtype == np.float32
        np.testing.assert_equal(found, reference.state_dict()[name].float().numpy())


def test_every_misfit_is_listed_and_the_model_stays(path):
    arrays = nn.load(path)
    del arrays["bn1.bias"], arrays["conv1.weight"]
    arrays |= {"head.weight": np.zeros(1), "bn1.weight": np.zeros(4, np.int8)}
    nn.save(path, arrays)
    model = small(classes=7, rng=1)
    with pytest.raises(ValueError, match="unchanged") as raised:
        model.load(path)
    assert str(raised.value).splitlines()[1:] == [
        "  missing: conv1.weight; bn1.bias",
        "  unexpected: head.weight",
        "  misshapen: fc.weight is (5, 8), not (7, 8); fc.bias is (5,), not (7,)",
        "  not floating-point: bn1.weight",
    ]
    np.testing.assert_equal(contents(model), contents(small(classes=7, rng=1)))


def test_a_new_head_can_be_left_out(path):
    model = small(classes=7, rng=1).load(path, ignore=["fc"])
    np.testing.assert_equal(model.conv1.weight.numpy(), small().conv1.weight.numpy())


def test_a_file_cut_short_or_extended_is_refused(path):
    whole = path.read_bytes()
    cuts = [whole[:size] for size in (0, 3, 8, 100, len(whole) // 2, len(whole) - 1)]
    for damaged in (*cuts, whole + b"\n", b"\xef\xbb\xbf" + whole, b"\xff" * 8 + whole[8:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a whole safetensors file"):
            small().load(path)


def write_pickle(path, **options):
    torch.save({"a": torch.ones(1)}, path, **options)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (write_pickle, "zip or pickle"),
        (lambda path: write_pickle(path, _use_new_zipfile_serialization=False), "zip or pickle"),
        (lambda path: path.write_text("version https://git-lfs\nsize 1\n"), "Git LFS pointer"),
        (lambda path: safetensors.numpy.save_file({}, path, {"nbops_format": "2"}), "format '2'"),
        (
            lambda path: safetensors.torch.save_file(
                {"a": torch.ones(1).to(torch.float8_e4m3fn)}, path
            ),
            "a type that NumPy lacks",
        ),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(path, write, message):
    write(path)
    with pytest.raises(ValueError, match=message):
        small().load(path)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    asked = []

    def download(name, file):
        asked.append(name)
        raise OSError("no such model")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for source in ("runs/last.safetensors", tmp_path / "absent", "absent", "owner/absent"):
        with pytest.raises(FileNotFoundError, match=r"absent|last"):
            nn.load(source)
    assert asked == ["owner/absent"]


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fail(*paths):
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(OSError, match="no space"):
        small(rng=1).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_the_optimiser_and_its_loss_scale_are_restored(path):
    def optimizer(scale):
        return nn.SGD(small().parameters(), 0.1, 0.9, loss_scale=nn.LossScale(np.float32(scale)))

    state = {name: value.numpy() + 1 for name, value in optimizer(7).state_dict().items()}
    nn.save(path, state)
    restored = optimizer(1)
    restored.load_state_dict(nn.load(path))
    np.testing.assert_equal({name: x.numpy() for name, x in restored.state_dict().items()}, state)

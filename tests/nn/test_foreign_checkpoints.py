"""Checkpoints as PyTorch, safetensors and huggingface_hub write them."""

import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

import nbops
from nbops import nn, passes
from tests.nn import torch_resnet
from tests.nn.test_checkpoints import contents, small

INDEX = "model.safetensors.index.json"


@pytest.fixture
def reference():
    return torch_resnet.ResNet((1, 1), 5, width=4)


@pytest.fixture
def sharded(reference, tmp_path):
    huggingface_hub.save_torch_model(reference, tmp_path, max_shard_size=2000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    return tmp_path


def assert_holds(model, reference):
    for name, found in contents(model).items():
        np.testing.assert_equal(found, reference.state_dict()[name].numpy())


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"_orig_mod.module.{name}",
        lambda name: name.replace("layer1.", "layer1._orig_mod."),
    ],
)
def test_the_prefixes_of_wrappers(reference, rename, tmp_path):
    state = {rename(name): value for name, value in reference.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    assert_holds(small().load(tmp_path), reference)
    assert_holds(small().load_state_dict(state), reference)
    model = small(classes=7).load(tmp_path, ignore=["fc"])
    np.testing.assert_equal(model.conv1.weight.numpy(), reference.conv1.weight.detach().numpy())


def test_a_part_that_is_really_called_module():
    model = nn.Module()
    model.module = nn.Linear(1, 1, bias=False)
    for value, name in enumerate(("module.weight", "module.module.weight")):
        model.load_state_dict({name: np.full((1, 1), value, np.float32)})
        assert model.module.weight.numpy() == value


def test_shards_by_their_folder_or_their_index(reference, sharded):
    assert_holds(small().load(sharded), reference)
    assert_holds(small().load(sharded / INDEX), reference)
    assert nn.load(sharded).keys() == reference.state_dict().keys()


def test_shards_on_the_hub(reference, sharded, monkeypatch):
    def download(repository, name):
        if not (sharded / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(f"no {name}")
        return str(sharded / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_holds(small().load("owner/model"), reference)
    (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors .*\.bin"):
        nn.load("owner/model")


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("{", "not an index"),
        ("[" * 100_000, "nested too deeply"),
        ('{"architecture": "resnet18"}', "weight_map"),
        ('{"weight_map": {"a": 1}}', "not an index"),
        ('{"weight_map": {"a": "../model.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"a": "absent.safetensors"}}', "No such file.*absent"),
        ('{"weight_map": {"a": "SHARD"}}', "which lacks it"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(8),
)
def test_a_bad_index(sharded, index, message):
    shard = json.loads((sharded / INDEX).read_text())["weight_map"]["fc.bias"]
    (sharded / INDEX).write_text(index.replace("SHARD", shard))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        nn.load(sharded)


@pytest.mark.parametrize("size", [2000, "1GB"])
def test_a_folder_of_pickles(reference, tmp_path, size):
    huggingface_hub.save_torch_model(
        reference, tmp_path, max_shard_size=size, safe_serialization=False
    )
    for source in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises((ValueError, FileNotFoundError), match=r"\.bin is .*pickle.*save_file"):
            nn.load(source)


def pair(library, tie):
    """The second layer's name sorts first, and that is the one that safetensors keeps."""
    model = library.Module()
    model.encode, model.decode = library.Linear(3, 3), library.Linear(3, 3)
    if tie == "weight":
        model.decode.weight = model.encode.weight
    elif tie == "layer":
        model.decode = model.encode
    return model


SAVERS = [
    lambda model, folder: safetensors.torch.save_model(model, folder / "model.safetensors"),
    lambda model, folder: huggingface_hub.save_torch_model(model, folder, max_shard_size=40),
    lambda model, folder: nn.save(folder / "model.safetensors", model.state_dict()),
]


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(("theirs", "ours"), [("weight",) * 2, ("layer",) * 2, ("weight", None)])
def test_tied_weights(save, theirs, ours, tmp_path):
    reference = pair(torch.nn, theirs)
    save(reference, tmp_path)
    model = pair(nn, ours).load(tmp_path)
    assert_holds(model, reference)
    assert (model.decode.weight is model.encode.weight) == bool(ours)


def test_weights_that_differ_do_not_go_into_one_tensor():
    with pytest.raises(ValueError, match=r"encode\.weight and decode\.weight differ"):
        pair(nn, "weight").load_state_dict(pair(torch.nn, None).state_dict())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("fused", [False, True])
def test_running_statistics_stay_float32(dtype, fused):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm(1, momentum=1), nn.ReLU())
    model.load_state_dict(model.state_dict() | {"0.weight": np.ones((1, 1, 1, 1))})
    model.to(dtype=dtype)
    x = np.array([-400, 400, -400, 400], dtype).reshape(1, 2, 2, 1)
    staged = nn.staged(model, lambda f: nbops.to_static(f, passes=[passes.fuse_resunit]))
    network = staged if fused else model
    network(x)
    assert (model[1].weight.dtype, model[1].running_var.dtype) == (dtype, np.float32)
    np.testing.assert_allclose(model[1].running_var.numpy(), 400**2 * 4 / 3, rtol=1e-6)
    model.eval()
    y = network(x).numpy()
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype(float).ravel(), [0, 0.75**0.5] * 2, rtol=1e-2)


def test_running_statistics_that_were_saved_in_float16(tmp_path):
    halves = {name: array.astype(np.float16) for name, array in contents(small()).items()}
    nn.save(tmp_path / "model.safetensors", halves)
    model = small(rng=1).to(dtype="float16").load(tmp_path)
    np.testing.assert_equal(contents(model), halves)
    assert model.bn1.running_var.dtype == np.float32

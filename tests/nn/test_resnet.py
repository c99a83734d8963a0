"""Whole networks against PyTorch, and the GPU kernels' step against the cpu's."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_images

import nbops
from nbops import nn, ops, passes
from nbops.ir import execution
from nbops.ops.layers import resunit
from nbops.runtime.devices import CPU
from tests.nn import torch_resnet


def error(found, wanted):
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / max(np.linalg.norm(wanted), 1e-300)


def fused(model):
    return nn.staged(model, lambda f: nbops.to_static(f, [passes.fuse_resunit]))


def photographs(size):
    """The centres of scikit-learn's two photographs, normalised as for ImageNet."""
    images = np.stack(load_sample_images().images) / 255
    top, left = ((extent - size) // 2 for extent in images.shape[1:3])
    crops = images[:, top : top + size, left : left + size]
    return (crops - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def nchw(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2)


@pytest.fixture(params=["resnet18", "resnet50"])
def pretrained(request):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    name, reference = f"timm/{request.param}.a1_in1k", getattr(torch_resnet, request.param)()
    reference.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    return getattr(nn, request.param)().load(name), reference


def test_pretrained_logits_are_pytorchs(pretrained):
    model, reference = (each.eval() for each in pretrained)
    image = photographs(224)[1:].astype(np.float32)
    with torch.no_grad(), nbops.no_grad():
        wanted = reference(nchw(image))
        for network in (model, fused(model)):
            assert error(network(image), wanted) < 1e-4


def test_a_float64_step_is_pytorchs(pretrained):
    model, reference = pretrained[0].to(dtype="float64"), pretrained[1].double()
    images, labels, start = photographs(64), np.array([698, 985]), model.state_dict()
    torch.nn.functional.cross_entropy(reference(nchw(images)), torch.tensor(labels)).backward()
    for network in (model, fused(model)):
        model.load_state_dict(start)
        ops.cross_entropy(network(images), labels).backward()
        for name, param in model.parameters().items():
            assert error(param.grad, reference.get_parameter(name).grad) < 1e-8, name
            param.grad = None
        for name, buffer in model.buffers().items():
            assert error(buffer, reference.get_buffer(name)) < 1e-8, name


def test_resnet34_has_torchvisions_names_and_shapes():
    with torch.device("meta"):
        reference = torch_resnet.resnet34().state_dict()
    wanted = {name: x.shape for name, x in reference.items() if "num_batches" not in name}
    assert {name: x.shape for name, x in nn.resnet34().state_dict().items()} == wanted


@pytest.mark.sweep  # test_on_cuda.py takes a smaller step, and tests/passes checks these rewrites
def test_a_float16_step_on_the_emulator(monkeypatch):
    rng = np.random.default_rng(0)
    images, labels = rng.standard_normal((4, 6, 6, 8)).astype(np.float16), np.arange(4)
    calls, run_op = [], execution.run_op

    def recording(op, device, arrays, attrs):
        results = run_op(op, device, arrays, attrs)
        if op.name.startswith("fused_"):
            calls.append((op, arrays, attrs, results))
        return results

    def logits_on(device):
        options = {"bottleneck": True, "width": 8, "in_channels": 8, "small_images": True}
        model = nn.ResNet((2, 1), 8, **options, rng=0).to(device)
        logits = fused(model)(images if device == "cpu" else nbops.tensor(images, device=device))
        nn.LossScale(np.float32(64)).scaled(ops.cross_entropy(logits, labels)).backward()
        assert {param.grad.dtype for param in model.parameters().values()} == {np.dtype("float32")}
        return logits.numpy()

    wanted = logits_on("cpu")
    monkeypatch.setattr(execution, "run_op", recording)
    with nbops.profile() as profile:
        assert error(logits_on("emulator"), wanted) < 2e-2
    assert all(launch.ptx for launch in profile.launches)
    assert {attrs.get("grad_add_stride") for _, _, attrs, _ in calls} == {None, (1, 1), (2, 2)}
    for op, arrays, attrs, results in calls:
        replayed = on_the_cpu(run_op, op, dict(zip(attrs["operands"], arrays, strict=True)), attrs)
        for name, found in zip(attrs["results"], results, strict=True):
            assert error(found, replayed[name]) < 3e-3, (op.name, name)


def on_the_cpu(run_op, op, given, attrs):
    """A fused op's results by name, with what only GPUs fuse taken apart."""
    options = {key: attrs[key] for key in attrs.keys() - {"operands", "results", "keeps"}}

    def run(op, given, results, **options):
        names = {"operands": tuple(given), "results": tuple(results)}
        found = run_op(op, CPU, list(given.values()), options | names)
        return dict(zip(results, found, strict=True))

    def with_mask(name, activation):
        return {name: activation, "mask": np.packbits(activation <= 0, -1, "little")}

    if op is resunit.ADD_RELU:
        return with_mask("output", run(op, given, ["output"])["output"])
    kept = {}
    if op is resunit.CONV_BN and "scale" in given:
        branches = {f"{name}1": given.pop(name) for name in ("x", "mean", "scale", "bias")}
        branches |= {name: given.pop(name) for name in list(given) if name.endswith("2")}
        given["x"] = run(resunit.ADD_RELU, branches, ["output"])["output"]
        kept = with_mask("activation", given["x"])
    if (mask := given.pop("mask", None)) is not None and "input2" not in given:
        is_zero = np.unpackbits(mask, -1, None, "little")
        given["residual"] = np.where(is_zero, -1e3, 1e3).astype(np.float16)
    if op is resunit.NORM_BACKWARD:
        given["weight"] = np.eye(given["input"].shape[-1], dtype=np.float16)[..., None, None]
        op, options = resunit.BACKWARD, options | {"stride": 1, "padding": 0, "dilation": 1}
    return kept | run(op, given, [name for name in attrs["results"] if name not in kept], **options)


def test_the_digits_example_learns_and_resumes(tmp_path, capsys):
    path = Path(__file__).parents[2] / "examples" / "train_digits.py"
    spec = importlib.util.spec_from_file_location("train_digits", path)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)

    def train(name, *options):
        return example.main(["--checkpoint", str(tmp_path / name), *options])

    train("straight", "--stop-after", "2")
    train("paused", "--stop-after", "1")
    train("paused", "--stop-after", "2")
    assert "resuming after epoch 1" in capsys.readouterr().out
    np.testing.assert_equal(nn.load(tmp_path / "paused"), nn.load(tmp_path / "straight"))
    assert train("paused") > 0.97

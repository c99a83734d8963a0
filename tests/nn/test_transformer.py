"""A transformer's layers, AdamW and clipping, against PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import nn, ops
from nbops.ir import TraceError

TOKENS = np.random.default_rng(0).integers(0, 7, (3, 5))


def transformer(lib, math, softmax, p=0.0, wrap=lambda f: f):
    """The same model from either library's layers."""

    class Block(lib.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = lib.LayerNorm(4), lib.Linear(4, 12, bias=False)
            self.mlp = lib.Sequential(
                lib.Linear(4, 6), lib.GELU(), lib.Dropout(p), lib.Linear(6, 4)
            )

        def forward(self, x):
            qkv = self.qkv(self.norm(x))
            scores = math.einsum("bqd,bkd->bqk", qkv[..., :4], qkv[..., 4:8])
            scores = math.where(math.tril(math.ones_like(scores)) > 0, scores, -np.inf)
            x = x + softmax(scores, -1) @ qkv[..., 8:]
            return x + self.mlp(x)

    class Model(lib.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = lib.Embedding(7, 4, padding_idx=-1), lib.GroupNorm(2, 20)
            self.blocks = lib.ModuleList([Block()]).append(Block())
            self.unused = lib.LayerNorm((2, 3), bias=False)

        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = wrap(block)(x)
            return (self.norm(x.reshape(-1, 20)) ** 3).mean()

    return Model()


def ours(**options):
    return transformer(nn, np, ops.softmax, **options).to(dtype="float64")


def assert_same(found, wanted, tolerance=1e-9):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert_allclose(found[name].numpy(), value.detach().numpy(), tolerance, 1e-12, err_msg=name)


@pytest.mark.parametrize("way", ["eager", "pure"])
def test_training_follows_pytorch(way):
    torch.manual_seed(0)
    theirs = transformer(torch.nn, torch, torch.softmax).double()
    model = ours().load_state_dict(theirs.state_dict())
    options = {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.3 * (way == "eager")}
    peer = torch.optim.AdamW(theirs.parameters(), 0.05, **options)
    optimiser, (params, buffers), state = (
        nn.AdamW(model.parameters(), 0.05, **options),
        model.snapshot(),
        None,
    )

    @nbops.to_static
    def step(params, state, lr):
        grads = nbops.grad(lambda p: nn.functional_call(model, p, buffers, TOKENS)[0])(params)
        return nn.adamw_update(params, nn.clip_grad_norm(grads, 0.5)[0], state, lr, **options)

    for _ in range(4):
        peer.zero_grad()
        theirs(torch.tensor(TOKENS)).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        peer.step()
        if way == "pure":
            params, state = step(params, state, 0.05)
        else:
            optimiser.zero_grad()
            model(TOKENS).backward()
            optimiser.step(max_grad_norm=0.5)
    assert_same(params if way == "pure" else model.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
def test_dropout_draws_the_same_masks_eagerly_checkpointed_and_staged(device):
    models = [ours(p=0.5, wrap=wrap) for wrap in (lambda f: f, nbops.checkpoint, nbops.checkpoint)]
    for model in models:
        model.load_state_dict(models[0].state_dict()).to(device)
        for index, block in enumerate(model.blocks):
            block.mlp[2].seed = nbops.tensor(100 * index)
    losses = []
    for call in (*models[:2], nn.staged(models[2], nbops.to_static)):
        first, second = (call(nbops.tensor(TOKENS, device=device)) for _ in range(2))
        second.backward()
        losses.append([first.item(), second.item()])
    assert losses[0][0] != losses[0][1]
    assert_allclose(losses[1:], [losses[0]] * 2)
    grads = [{n: p.grad for n, p in x.parameters().items() if "unused" not in n} for x in models]
    assert_same(grads[1], grads[0])
    assert_same(grads[2], grads[0])
    assert models[0].eval()(TOKENS).item() == models[0](TOKENS).item()


def test_checkpoint_updates_running_statistics_once():
    x, layers = np.random.default_rng(0).standard_normal((4, 2)), [nn.BatchNorm(2), nn.BatchNorm(2)]
    layers[0](x)
    nbops.checkpoint(layers[1])(x).sum().backward()
    assert_same(layers[1].buffers(), layers[0].buffers())
    assert not layers[1].running_mean.requires_grad


@pytest.mark.parametrize("stage", [nbops.vmap, nbops.to_static])
@pytest.mark.parametrize("wrap", [lambda f: f, nbops.checkpoint])
def test_a_trace_does_not_freeze_a_mask(stage, wrap):
    layer = nn.Dropout(rng=0)
    seed = layer.seed.item()
    with pytest.raises(TraceError, match="Dropout cannot update its seed"):
        stage(wrap(layer))(np.ones((2, 3)))
    assert layer.seed.item() == seed


def test_adamw_resumes_from_a_file_and_skips_an_overflow(tmp_path):
    def run(optimiser, w, slopes):
        for slope in slopes:
            optimiser.zero_grad()
            optimiser.loss_scale.scaled((w * w * slope).sum()).backward()
            optimiser.step(max_grad_norm=3)

    def start(values):
        w = nbops.tensor(values, "float32", requires_grad=True)
        return nn.AdamW({"w": w}, 0.1, loss_scale=nn.LossScale()), w

    whole, first = start([1, -2]), start([1, -2])
    run(*whole, [1, 2, 3])
    with np.errstate(all="ignore"):
        run(*first, [1, np.inf, 2])
    nn.save(tmp_path / "adamw.safetensors", first[0].state_dict())
    second = start(first[1].numpy())
    second[0].load_state_dict(nn.load(tmp_path / "adamw.safetensors"))
    run(*second, [3])
    assert_array_equal(second[1].numpy(), whole[1].numpy())
    assert second[0].state_dict()["step.w"] == 3


def test_adamw_and_clipping_in_float16_neither_vanish_nor_overflow():
    params, _ = nn.adamw_update({"w": np.float16([1])}, {"w": np.float16([1e-5])}, None, 0.25)
    assert (params["w"].dtype, round(params["w"].item(), 2)) == (np.float16, 0.75)
    grads, norm = nn.clip_grad_norm({"a": np.float16([3e4] * 9), "b": np.float16([6e4] * 4)}, 5)
    assert (norm.item(), grads["a"].tolist()[0], grads["b"].dtype) == (15e4, 1, np.float16)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.GroupNorm(3, 4), "must divide"),
        (lambda: nn.Embedding(3, 4, 3), "padding_idx"),
        (lambda: nn.Dropout(2), "between 0 and 1"),
        (lambda: nn.LayerNorm(3)(np.ones((2, 4))), "normalised shape"),
        (lambda: nn.ModuleList([np.sin]), "takes modules"),
        (lambda: nn.AdamW({}, betas=(1, 0.9)), "betas"),
        (lambda: nn.adamw_update({"w": np.ones(2)}, {"w": np.ones(2)}, {}, 1), "missing: step.w"),
        (lambda: nn.clip_grad_norm([np.ones(2)], 1), "dict of gradients"),
        (lambda: nn.clip_grad_norm({}, -1), "max_norm"),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()

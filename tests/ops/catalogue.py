"""Every op described once: how to call it, an independent reference, and sample shapes."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.special
import torch
import torch.nn.functional as F

from nbops import ops


@dataclass
class Case:
    """``reference`` takes torch tensors. Names in ``shapes`` can be symbolic, and are ``SIZES``."""

    name: str
    function: Callable
    reference: Callable
    shapes: tuple
    positive: bool = False

    def arrays(self, dtype=np.float64, sizes=None):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        arrays = []
        for shape in self.shapes:
            shape = [(sizes or SIZES).get(size, size) for size in shape]
            # Distinct values, away from the kinks at 0 and at ties, even in bfloat16.
            count = math.prod(shape)
            values = (rng.permutation(count) + rng.uniform(0.2, 0.8)) / max(count, 1) * 1.5 + 0.25
            signs = 1 if self.positive else rng.choice([-1, 1], count)
            arrays.append((values * signs).reshape(shape).astype(dtype))
        return arrays


SIZES = {"n": 3, "m": 4, "h": 5}
MATRIX, CUBE, IMAGE = ("n", "m"), ("n", 2, "m"), ("n", "h", 4, 2)
CASES = []


def case(name, function, reference, *shapes, positive=False):
    CASES.append(Case(name, function, reference or function, shapes or (MATRIX,), positive))


def nchw(function):
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


for name in ("exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "abs", "sign", "floor"):
    case(name, getattr(ops, name), getattr(torch, name))
case("negative", lambda x: -ops.square(x), lambda x: -(x**2))
for name in ("log", "log1p", "sqrt", "rsqrt"):
    case(name, getattr(ops, name), getattr(torch, name), positive=True)
for name in ("sinh", "cosh", "tan", "log2", "log10"):
    case(name, getattr(np, name), getattr(torch, name), positive=True)
case("logaddexp", np.logaddexp, torch.logaddexp, MATRIX, ("m",))
for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "remainder"):
    case(name, getattr(ops, name), getattr(torch, name), ("n", 1, "m"), (2, 1))
case(
    "floor_divide",
    lambda a, b: b * (a // b) + a,
    lambda a, b: b * (a // b).detach() + a,
    MATRIX,
    ("m",),
)
case("scalars", lambda x: (2 - x) * 0.5 / 3 + 1 / x, None)
case("pow", lambda x: x**3 + x**2 + x**-1 + x**0 + x**1, None)
case("pow-root", lambda x: ops.pow(x, 1.5) + 2**x, lambda x: x**1.5 + 2**x, positive=True)
case("pow-arrays", ops.pow, torch.pow, MATRIX, ("m",), positive=True)
for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    ours = getattr(ops, name)
    theirs = torch.eq if name == "equal" else getattr(torch, name)
    case(
        name,
        lambda a, b, compare=ours: ops.where(compare(a, b), a * b, b),
        lambda a, b, compare=theirs: torch.where(compare(a, b), a * b, b),
        MATRIX,
        ("m",),
    )
case("bitwise", lambda x: x * (((x > 0) & (x < 1)) | (~(x > -1) ^ (x > 1.5))), None)
case("cast", lambda x: ops.cast(ops.cast(x, "float64") ** 2, x.dtype), lambda x: x**2)

for label, axis, keep in (("all", (0, 1, 2), False), ("one", 1, False), ("two", (0, -1), True)):
    for name, theirs in (
        ("sum", torch.sum),
        ("max", torch.amax),
        ("min", torch.amin),
        ("mean", torch.mean),
        ("logsumexp", torch.logsumexp),
        ("var", lambda x, axis, keep: torch.var(x, axis, correction=0, keepdim=keep)),
        ("norm", lambda x, axis, keep: torch.linalg.vector_norm(x, 2, axis, keep)),
    ):
        ours = getattr(ops, name)
        case(
            f"{name}-{label}",
            lambda x, op=ours, axis=axis, keep=keep: op(x, axis=axis, keepdims=keep),
            lambda x, op=theirs, axis=axis, keep=keep: op(x, axis, keep),
            CUBE,
        )
case("std", lambda x: ops.std(x, 1, ddof=1), lambda x: x.std(1))
for order in (1, 3, math.inf):
    case(f"norm-{order}", lambda x, p=order: ops.norm(x, p, 1), lambda x, p=order: x.norm(p, 1))
case("prod", lambda x: ops.prod(x, (0, 2)), lambda x: x.prod(2).prod(0), ("n", 2, 2))
case("prod-all", ops.prod, torch.prod, ("m",))
case("cumsum", lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1))
case("cumprod", lambda x: ops.cumprod(x, 0), lambda x: x.cumprod(0))
case("any-all", lambda x: x.sum(1) * (x > 1).any(1) * (x > -1.5).all(1), None)
case("argmax", lambda x: x[:, 0] * (x.argmax(1) > x.argmin(1)), None)

case("matmul", ops.matmul, torch.matmul, MATRIX, ("m", 2))
case("matmul-batched", ops.matmul, torch.matmul, (2, 1, "n", "m"), (2, "m", 2))
case("matmul-rows", ops.matmul, torch.matmul, CUBE, ("m", 2))
case("matmul-vectors", lambda a, v: (a @ v) @ a @ v, None, MATRIX, ("m",))
case("dot", ops.dot, lambda a, b: torch.einsum("ik,jkl->ijl", a, b), MATRIX, (2, "m", 2))
case("linear", ops.linear, F.linear, CUBE, (2, "m"), (2,))

case("reshape", lambda x: x.reshape(-1, 2), None, CUBE)
case("transpose", lambda x: x.transpose(2, 0, 1), lambda x: x.permute(2, 0, 1), CUBE)
case("swapaxes", lambda x: x.swapaxes(0, 2).ravel(), None, CUBE)
case("squeeze", lambda x: ops.expand_dims(x, (0, 2)).squeeze(0), lambda x: x[:, None])
case(
    "broadcast",
    lambda x: ops.broadcast_to(x, (2, x.shape[0], 3)),
    lambda x: x.expand(2, -1, 3),
    ("n", 1),
)
case(
    "concatenate",
    lambda a, b: ops.concatenate([a, b, a]),
    lambda a, b: torch.cat([a, b, a]),
    MATRIX,
    (2, "m"),
)
case(
    "stack",
    lambda a, b: ops.stack([a, b], -1),
    lambda a, b: torch.stack([a, b], -1),
    MATRIX,
    MATRIX,
)
case("split", lambda x: ops.split(x, [1, 3], 1)[1] ** 2, lambda x: x[:, 1:3] ** 2)
case("unstack", lambda x: math.prod(ops.unstack(x, axis=1)), lambda x: x[:, 0] * x[:, 1], CUBE)
case("slice", lambda x: x[1:, None, 1, ::2] * x[:-1, None, -2, -1:], None, CUBE)
case("slice-backwards", lambda x: ops.slice(x, -2, None, -2, axis=1), lambda x: x.flip(1)[:, 1::2])


def _written_through_a_view(x, row):
    y = x * x
    view = y[1:, None]
    view *= row
    return y


case(
    "set_slice",
    _written_through_a_view,
    lambda x, row: torch.cat([x[:1] ** 2, x[1:] ** 2 * row]),
    MATRIX,
    ("m",),
)
case("flip", lambda x: ops.flip(x, 0), lambda x: x.flip(0))
case(
    "pad",
    lambda x: ops.pad(x, ((1, 0), (2, 1)), constant_values=2),
    lambda x: F.pad(x, (2, 1, 1, 0), value=2),
)

PICKS = np.array([[2, 0, 2], [-1, 1, 2]])
ALONG = np.array([[2, 0, 1, 1], [2, 2, 0, 1]])
LABELS = np.array([1, -100, 3])
t = torch.from_numpy
case("gather", lambda x: ops.gather(x, PICKS, 1), lambda x: x[:, t(PICKS)])
case("gather-apart", lambda x: x[PICKS, :, PICKS[0]], lambda x: x[t(PICKS), :, t(PICKS[0])], CUBE)
case(
    "index_add",
    lambda x, u: ops.index_add(x, PICKS[0], u),
    lambda x, u: x.index_add(0, t(PICKS[0]), u),
    MATRIX,
    (3, "m"),
)
case(
    "take_along_axis",
    lambda x: ops.take_along_axis(x, ALONG, 0),
    lambda x: x.gather(0, t(ALONG)),
    ("n", 4),
)
case(
    "scatter_add",
    lambda x, u: ops.scatter_add(x, ALONG, u),
    lambda x, u: x.scatter_add(0, t(ALONG), u),
    ("n", 4),
    (2, 4),
)
case("embedding", lambda w: ops.embedding(ALONG, w), lambda w: F.embedding(t(ALONG), w))

case("conv2d", ops.conv2d, nchw(F.conv2d), IMAGE, (3, 2, 2, 3))
case(
    "conv2d-strided",
    lambda x, w: ops.conv2d(x, w, 2, (2, 1), (2, 1)),
    nchw(lambda x, w: F.conv2d(x, w, None, 2, (2, 1), (2, 1))),
    IMAGE,
    (2, 2, 3, 2),
)
case(
    "conv2d-grouped",
    lambda x, w: ops.conv2d(x, w, padding=1, groups=2),
    nchw(lambda x, w: F.conv2d(x, w, padding=1, groups=2)),
    IMAGE,
    (2, 1, 3, 3),
)
case(
    "conv1d",
    lambda x, w: ops.conv1d(x, w, (2,), 2, 2),
    nchw(lambda x, w: F.conv1d(x, w, None, 2, 2, 2)),
    ("n", "h", 2),
    (3, 2, 3),
)
for label, settings, weight in (
    ("", (2, 1, 1), (2, 3, 3, 2)),
    ("-dilated", ((1, 2), (0, 1), (2, 0), 2, (3, 1)), (2, 1, 2, 3)),
):
    case(
        "conv_transpose2d" + label,
        lambda x, w, settings=settings: ops.conv_transpose2d(x, w, *settings),
        nchw(lambda x, w, settings=settings: F.conv_transpose2d(x, w, None, *settings)),
        IMAGE,
        weight,
    )
for name in ("max_pool2d", "avg_pool2d"):
    ours, theirs = getattr(ops, name), getattr(F, name)
    for label, window in (("", (2,)), ("-overlapping", ((3, 2), (2, 1), 1))):
        case(
            name + label,
            lambda x, op=ours, window=window: op(x, *window),
            nchw(lambda x, op=theirs, window=window: op(x, *window)),
            ("n", "h", 4, 1),
        )

for name in ("relu", "gelu", "silu", "leaky_relu", "elu", "softplus"):
    case(name, getattr(ops, name), getattr(F, name))
case("relu6", lambda x: ops.relu6(x * 4), lambda x: F.relu6(x * 4))
case("hardswish", lambda x: ops.hardswish(x * 2), lambda x: F.hardswish(x * 2))
case("gelu-tanh", lambda x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"))
case("softplus-steep", lambda x: ops.softplus(x, 2, 2), lambda x: F.softplus(x, 2, 2))
case(
    "clip",
    lambda x: ops.clip(x, -0.5, 1) + ops.clip(x, max=0),
    lambda x: x.clip(-0.5, 1) + x.clip(max=0),
)
case("clip-arrays", ops.clip, torch.clip, MATRIX, ("m",), ("n", 1))
case("softmax", lambda x: ops.softmax(x, 0), lambda x: F.softmax(x, 0))
case("log_softmax", ops.log_softmax, lambda x: F.log_softmax(x, -1))
case(
    "layer_norm",
    ops.layer_norm,
    lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    CUBE,
    ("m",),
    ("m",),
)
case(
    "layer_norm-plain",
    lambda x: ops.layer_norm(x, x.shape[1:]),
    lambda x: F.layer_norm(x, x.shape[1:]),
    CUBE,
)
case(
    "rms_norm",
    lambda x, w: ops.rms_norm(x, w, eps=1e-3),
    lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
    MATRIX,
    ("m",),
)
case(
    "group_norm",
    lambda x, w, b: ops.group_norm(x, 2, w, b),
    nchw(lambda x, w, b: F.group_norm(x, 2, w, b)),
    ("n", 2, 4),
    (4,),
    (4,),
)
case(
    "batch_norm",
    ops.batch_norm,
    nchw(lambda x, w, b: F.batch_norm(x, None, None, w, b, True)),
    CUBE,
    ("m",),
    ("m",),
)
case(
    "batch_norm-inference",
    ops.batch_norm,
    lambda x, w, b, mean, var: (x - mean) / (var + 1e-5).sqrt() * w + b,
    MATRIX,
    *[("m",)] * 4,
    positive=True,
)


def _with_statistics(x):
    y, mean, var = ops.batch_norm(x, return_stats=True)
    return y * mean.astype(x.dtype) + var.astype(x.dtype)


case(
    "batch_norm-statistics",
    _with_statistics,
    lambda x: F.batch_norm(x, None, None, training=True) * x.mean(0) + x.var(0, correction=0),
)
case(
    "batch_norm-variance",
    lambda x: ops.batch_norm(x, return_stats=True)[2].astype(x.dtype),
    lambda x: x.var(0, correction=0),
)


def _dropout_by_mask(x):
    kept = ops.dropout(np.ones(x.shape), 0.25, seed=3).numpy() != 0
    return x * torch.tensor(kept) / 0.75


case("dropout", lambda x: ops.dropout(x, 0.25, seed=3), _dropout_by_mask)
case("mse_loss", ops.mse_loss, F.mse_loss, MATRIX, MATRIX)
for reduction in ("mean", "sum", "none"):
    options = {"reduction": reduction, "label_smoothing": 0.1 * (reduction == "mean")}
    case(
        f"cross_entropy-{reduction}",
        lambda x, options=options: ops.cross_entropy(x, LABELS, **options),
        lambda x, options=options: F.cross_entropy(x, t(LABELS), **options),
        (3, "m"),
    )
case("cross_entropy-soft", ops.cross_entropy, F.cross_entropy, MATRIX, MATRIX, positive=True)
case(
    "creation",
    lambda x: (
        x * ops.full_like(x, 2)
        + ops.arange(x.shape[1], device=getattr(x, "device", None)).astype(x.dtype) / x.shape[0]
    ),
    lambda x: x * 2 + torch.arange(x.shape[1]).double() / x.shape[0],
)

# NumPy's and SciPy's own names

for name in ("arctan", "arcsinh", "sinc", "deg2rad", "rad2deg"):
    case(name, getattr(np, name), getattr(torch, name))
for name in ("arcsin", "arccos", "arctanh"):
    ours, theirs = getattr(np, name), getattr(torch, name)
    case(name, lambda x, f=ours: f(x / 2), lambda x, f=theirs: f(x / 2))
case("arccosh", lambda x: np.arccosh(x + 1), lambda x: torch.arccosh(x + 1), positive=True)
case("sinc-small", lambda x: np.sinc(x / 8), lambda x: torch.sinc(x / 8))
case("cbrt", np.cbrt, lambda x: x.sign() * x.abs() ** (1 / 3))
for name in ("arctan2", "hypot", "fmax", "fmin", "logaddexp2"):
    case(name, getattr(np, name), getattr(torch, name), MATRIX, ("m",))
case(
    "round",
    lambda x: x * (np.round(x) + np.trunc(x) * np.ceil(x)),
    lambda x: x * (x.round() + x.trunc() * x.ceil()),
)
case(
    "select",
    lambda x: np.select([x > 1, x > 0], [x * x, -x], 2),
    lambda x: torch.where(x > 1, x * x, torch.where(x > 0, -x, 2)),
)

SPECIAL = torch.special
for name in ("erfc", "erfcx", "ndtr", "log_ndtr"):
    case(name, getattr(scipy.special, name), getattr(SPECIAL, name))
case("log_expit", scipy.special.log_expit, F.logsigmoid)
case("gammaln", scipy.special.gammaln, SPECIAL.gammaln, positive=True)
# PyTorch's own trigamma has only nine digits, and so has the gradient of its digamma.
case(
    "digamma",
    scipy.special.digamma,
    lambda x: SPECIAL.digamma(x + 64) - sum(1 / (x + k) for k in range(64)),
    positive=True,
)
case(
    "gamma",
    lambda x: scipy.special.gamma(x) * scipy.special.gammasgn(x),
    lambda x: x.lgamma().exp(),
    positive=True,
)
for name, theirs in (
    ("logit", SPECIAL.logit),
    ("ndtri", SPECIAL.ndtri),
    ("erfinv", SPECIAL.erfinv),
    ("erfcinv", lambda x: SPECIAL.erfinv(1 - x)),
):
    ours = getattr(scipy.special, name)
    case(name, lambda x, f=ours: f(x / 2), lambda x, f=theirs: f(x / 2), positive=True)
for name, theirs in (
    ("betaln", lambda a, b: a.lgamma() + b.lgamma() - (a + b).lgamma()),
    ("beta", lambda a, b: (a.lgamma() + b.lgamma() - (a + b).lgamma()).exp()),
    ("xlogy", SPECIAL.xlogy),
    ("xlog1py", SPECIAL.xlog1py),
):
    case(name, getattr(scipy.special, name), theirs, MATRIX, ("m",), positive=True)

for label, subscripts, *shapes in (
    ("attention", "bqd,bkd->bqk", CUBE, ("n", 3, "m")),
    ("chain", "ij,jk,k->i", MATRIX, ("m", 2), (2,)),
    ("diagonal", "iij,...j", ("n", "n", "m"), (2, "m")),
    ("outer", "i,jk->ji", ("n",), (2, "m")),
):
    case(
        f"einsum-{label}",
        lambda *x, subscripts=subscripts: np.einsum(subscripts, *x),
        lambda *x, subscripts=subscripts: torch.einsum(subscripts, *x),
        *shapes,
    )
case(
    "tensordot",
    lambda a, b: np.tensordot(a, b, ([2, 0], [0, 1])),
    lambda a, b: torch.tensordot(a, b, ([2, 0], [0, 1])),
    CUBE,
    ("m", "n", 2),
)
case("inner", np.inner, torch.inner, MATRIX, (2, "m"))
case("kron", np.kron, torch.kron, MATRIX, (2,))
case("cross", np.cross, lambda a, b: torch.linalg.cross(a, b[None]), ("n", 3), (3,))
case("repeat", lambda x: np.repeat(x, 2, 1), lambda x: x.repeat_interleave(2, 1))
case(
    "repeat-each",
    lambda x: np.repeat(x, [2, 0, 1], 1),
    lambda x: x.repeat_interleave(torch.tensor([2, 0, 1]), 1),
    ("n", 3),
)
case("tile", lambda x: np.tile(x, (2, 1, 2)), lambda x: x.tile((2, 1, 2)))
case("roll", lambda x: np.roll(x, (1, -5), (0, 1)), lambda x: x.roll((1, -5), (0, 1)))
case("triangles", lambda x: np.tril(x, -1) - np.triu(x, 1), lambda x: x.tril(-1) - x.triu(1), CUBE)
case("diag", lambda v: np.diag(v, 1) + np.diag(v, -1), lambda v: v.diag(1) + v.diag(-1), ("n",))
case("diagonal", lambda x: np.diagonal(x, 1, 0, 2), lambda x: x.diagonal(1, 0, 2), CUBE)
case("trace", np.trace, torch.trace)
case("stacks", lambda x: np.dstack([x, x * x]), lambda x: torch.dstack([x, x * x]))
case("array_split", lambda x: np.array_split(x, 3, 1)[1], lambda x: x.tensor_split(3, 1)[1])
case("gradient", lambda x: np.gradient(x, axis=1), lambda x: torch.gradient(x, dim=1)[0])
case(
    "linspace",
    lambda a, b: np.linspace(a, b, 4),
    lambda a, b: torch.stack([a + (b - a) * k / 3 for k in range(4)]),
    ("n",),
    (),
)
for mode, theirs in (("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular")):
    case(
        f"pad-{mode}",
        lambda x, mode=mode: np.pad(x, ((1, 0), (2, 3)), mode),
        lambda x, mode=theirs: F.pad(x[None], (2, 3, 1, 0), mode)[0],
    )
case("sort", lambda x: np.sort(x, 0), lambda x: x.sort(0).values)
case("topk", lambda x: ops.topk(x, 2).values, lambda x: x.topk(2).values)
case("median", lambda x: np.median(x, 1), lambda x: x.quantile(0.5, 1))


def _assigned(index):
    def assign(x, values):
        y = x * 2
        y[index(x)] = values
        return y

    return assign


case("setitem", _assigned(lambda x: np.s_[1:, None, ::2]), None, MATRIX, ())
case("setitem-mask", _assigned(lambda x: x[:, 0] > 0), None, MATRIX, ("m",))
case("setitem-positions", _assigned(lambda x: np.s_[:, [2, 0]]), None, MATRIX, ("n", 2))
case(
    "index_put-accumulate",
    lambda x, u: ops.index_put(x, PICKS[0], u, accumulate=True),
    lambda x, u: x.index_put((t(PICKS[0]),), u, accumulate=True),
    MATRIX,
    (3, "m"),
)
for label, options in (
    ("nearest", {"scale_factor": (1.5, 2)}),
    ("bilinear", {"size": (7, 3), "mode": "bilinear"}),
    ("corners", {"scale_factor": 2, "mode": "bilinear", "align_corners": True}),
):
    case(
        f"interpolate-{label}",
        lambda x, options=options: ops.interpolate(x, **options),
        nchw(lambda x, options=options: F.interpolate(x, **options)),
        ("n", "h", 2, 1),
    )

SQUARES = (2, "n", "n")


def linalg_case(name, function, *shapes):
    """``function(linalg, a, ...)``, on matrices whose singular values are well apart."""

    def conditioned(a, arange):
        rows, columns = (arange(size) for size in a.shape[-2:])
        on_diagonal = (rows[:, None] == columns) * (columns + 1)
        return a / 4 + (on_diagonal.astype(a.dtype) if hasattr(a, "astype") else on_diagonal)

    def ours(a, *others):
        a = ops.cast(a, a.dtype)
        return function(
            np.linalg, conditioned(a, lambda n: ops.arange(n, device=a.device)), *others
        )

    def theirs(a, *others):
        return function(torch.linalg, conditioned(a, torch.arange), *others)

    case(f"linalg-{name}", ours, theirs, *(shapes or [SQUARES]))


def _from_eigenvectors(linalg, a):
    w, v = linalg.eigh((a + a.mT) / 2)
    return v * v * w[..., None, :]


def _from_singular_vectors(linalg, a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return (u * u * s[..., None, :]) @ (vh * vh) + u @ vh


linalg_case("solve", lambda linalg, a, b: linalg.solve(a, b[None]), SQUARES, ("n", 2))
linalg_case("solve-vector", lambda linalg, a, b: linalg.solve(a, b), ("n", "n"), ("n",))
linalg_case("inv", lambda linalg, a: linalg.inv(a))
linalg_case("det", lambda linalg, a: linalg.det(a))
linalg_case("slogdet", lambda linalg, a: math.prod(linalg.slogdet(-a)))
linalg_case("cholesky", lambda linalg, a: linalg.cholesky((a + a.mT) / 2))
linalg_case("eigh", _from_eigenvectors)
linalg_case("eigvalsh", lambda linalg, a: linalg.eigvalsh((a + a.mT) / 2, "U"))
linalg_case("matrix_power", lambda linalg, a: linalg.matrix_power(a, -3), ("n", "n"))
for label, shape in (("wide", MATRIX), ("tall", (2, "m", 2))):
    linalg_case(f"svd-{label}", _from_singular_vectors, shape)
    linalg_case(f"pinv-{label}", lambda linalg, a: linalg.pinv(a), shape)
for order in (1, -1, 2, -2, math.inf, "nuc"):
    linalg_case(f"norm-{order}", lambda linalg, a, order=order: linalg.norm(a, order), MATRIX)
case(
    "norm-negative",
    lambda x: np.linalg.norm(x, -2, 1) + np.linalg.norm(x, -math.inf, 1),
    lambda x: x.norm(-2, 1) + x.norm(-math.inf, 1),
)

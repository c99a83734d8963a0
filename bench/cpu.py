"""The cpu device beside PyTorch and NumPy: float32, channels-last, equal threads, interleaved."""

import functools
import statistics
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.special
import threadpoolctl
import torch
from _report import Report, parser
from torch.nn import functional

import nbops
from nbops import kernels
from nbops.benchmark.resnet50_layers import distinct_layers
from nbops.dtypes import FLOAT32
from nbops.kernels.cpu import config
from nbops.kernels.cpu.config import ConvProblem, CpuConfig
from nbops.runtime.cpu import host_memory, threads
from nbops.runtime.timer import measure_interleaved

EPS = 1e-5
TOLERANCE = 1e-4  # of the relative L2 difference from PyTorch
MASK_MARGIN = 1e-4  # far above the rounding error of a ReLU's input
SCALING_LAYERS = ("layer1.0.conv2", "layer2.0.conv2", "layer3.2.conv1")


def race(contenders, repeats):
    """Milliseconds for each, in the order given."""
    calls = {name: [call] for name, call in contenders.items()}
    return [1e3 * t.seconds for t in measure_interleaved("cpu", calls, repeats=repeats).values()]


def difference(ours, theirs):
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    if not error < TOLERANCE:
        raise SystemExit(f"a result differs from PyTorch's by {error:.1e}")
    return error


def channels_last(shape):
    """An NHWC shape's random tensor, as PyTorch indexes it."""
    return torch.randn(shape).permute(0, 3, 1, 2)


def as_nhwc(tensor):
    return tensor.detach().permute(0, 2, 3, 1).numpy()


class Backward:
    """One layer's batch norm, ReLU and convolution, with its backward in both libraries."""

    def __init__(self, layer):
        g = self.geometry = layer.geometry
        torch.manual_seed(0)
        self.norms = [
            [channels_last(g.input_shape), torch.randn(g.c), torch.randn(g.c)]
            for _ in range(2 if layer.mode == "dual" else 1)
        ]
        self.residual = [channels_last(g.input_shape)] if layer.mode == "shortcut" else []
        weight = channels_last((g.k, g.r, g.s, g.c))
        self._clear_the_relu_threshold()
        leaves = [weight, *(tensor for norm in self.norms for tensor in norm), *self.residual]
        self.leaves = [leaf.requires_grad_() for leaf in leaves]

        activation = self._before_relu().relu_()
        y = functional.conv2d(activation, weight, None, g.stride, g.padding[0][0])
        self.outputs = [y, activation] if layer.grad_add else [y]
        self.upstream = [channels_last(as_nhwc(output).shape) for output in self.outputs]

        bn, *second = map(self._saved, self.norms)
        self.arguments = as_nhwc(self.upstream[0]), weight.detach().numpy(), bn
        self.options = {
            "bn2": second[0] if second else None,
            "residual": as_nhwc(self.residual[0]) if self.residual else None,
            "grad_add": as_nhwc(self.upstream[1]) if layer.grad_add else None,
            "conv_input": None if layer.mode == "plain" else as_nhwc(activation),
        }

    def ours(self):
        g = self.geometry
        return kernels.fused_dconv_drelu_dbn(
            *self.arguments, **self.options, stride=g.stride, padding=g.padding
        )

    def pytorch(self):
        return torch.autograd.grad(self.outputs, self.leaves, self.upstream, retain_graph=True)

    def difference(self):
        ours = [gradient for gradient in self.ours() if gradient is not None]
        weight, *others = self.pytorch()
        theirs = [weight, *(as_nhwc(g) if g.ndim == 4 else g for g in others)]
        return max(difference(*pair) for pair in zip(ours, theirs, strict=True))

    def _before_relu(self):
        terms = [functional.batch_norm(x, None, None, *rest, True) for x, *rest in self.norms]
        return functools.reduce(torch.add, terms + self.residual)

    def _clear_the_relu_threshold(self):
        """Move inputs that rounding could put on either side, or the check would count flips."""
        x, gamma, _ = self.norms[0]
        gamma += gamma.sign() / 2
        while (close := self._before_relu().abs() < MASK_MARGIN).any():
            x[close] += 20 * MASK_MARGIN

    @staticmethod
    def _saved(norm):
        x, gamma, beta = (tensor.detach() for tensor in norm)
        var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        vectors = (vector.numpy() for vector in (mean, (var + EPS).rsqrt(), gamma, beta))
        return kernels.SavedBatchNorm(as_nhwc(x), *vectors)


def chosen_layers(arguments, batch, names=None):
    """Those that follow a batch norm and a ReLU, which is what the fused backward covers."""
    layers = [layer for layer in distinct_layers(batch) if layer.mode]
    if arguments.layer:
        found = [layer for layer in layers if layer.name == arguments.layer]
        if not found:
            raise SystemExit(f"--layer must be one of {', '.join(x.name for x in layers)}")
        return found
    if names or arguments.quick:
        return [layer for layer in layers if layer.name in (names or SCALING_LAYERS)]
    return layers


def backward(report, arguments):
    batch, rows = 1 if arguments.quick else 16, []
    for layer in chosen_layers(arguments, batch):
        case = Backward(layer)
        error = case.difference()
        ours, theirs = race({"nbops": case.ours, "PyTorch": case.pytorch}, arguments.repeats)
        algorithm = config.default(ConvProblem(layer.geometry, FLOAT32)).algorithm
        labels = layer.name, layer.shape_label, layer.mode_label, algorithm
        rows.append(
            [*labels, ours, theirs, 2e-6 * layer.geometry.flops / ours, error, theirs / ours]
        )
    headers = ["layer", "shape", "mode", "algorithm", "nbops ms", "PyTorch ms", "GFLOP/s"]
    report.table("The fused backward of ResNet-50", rows, [*headers, "difference", "speed-up"])
    ratios = [row[-1] for row in rows]
    mean = statistics.geometric_mean(ratios)
    report.target(f"1.25x PyTorch in geometric mean, at batch {batch}: {mean:.2f}x", mean >= 1.25)
    report.target(f"no layer under 0.9x: the least is {min(ratios):.2f}x", min(ratios) >= 0.9)


def gemm_contenders(size, activation, blocks):
    a, b, bias = torch.randn(size, size), torch.randn(size, size), torch.randn(size)
    left, right, row = a.numpy(), b.numpy(), bias.numpy()
    if activation is None:
        ours = functools.partial(kernels.gemm, left, right, config=blocks)
        return {"nbops": ours, "NumPy": lambda: left @ right, "PyTorch": lambda: a @ b}

    def numpy():
        result = left @ right
        result += row
        if activation == "relu":
            return np.maximum(result, 0, out=result)
        return np.multiply(result, scipy.special.ndtr(result), out=result)

    finish = torch.relu_ if activation == "relu" else functional.gelu
    return {
        "nbops": lambda: kernels.gemm(left, right, row, activation=activation, config=blocks),
        "NumPy": numpy,
        "PyTorch": lambda: finish(torch.addmm(bias, a, b)),
    }


def gemm(report, arguments):
    rows, blocks = [], arguments.blocks or config.GEMM[FLOAT32]
    for activation in (None, "relu", "gelu"):
        for size in [128] if arguments.quick else [512, 768, 1024, 1536, 2048]:
            contenders = gemm_contenders(size, activation, blocks)
            difference(contenders["nbops"](), contenders["PyTorch"]())
            ours, *peers = race(contenders, 3 * arguments.repeats)
            epilogue = f"bias, {activation}" if activation else "none"
            rows.append([size, epilogue, ours, *peers, 2e-6 * size**3 / ours, min(peers) / ours])
    headers = ["M = N = K", "epilogue", "nbops ms", "NumPy ms", "PyTorch ms", "GFLOP/s"]
    report.table("GEMM on the tiled kernel", rows, [*headers, "against the faster"])
    plain = min(row[-1] for row in rows if row[1] == "none")
    fused = min(row[-1] for row in rows if row[1] != "none")
    report.target(f"0.9x the faster peer at every size: the least is {plain:.2f}x", plain >= 0.9)
    report.target(f"ahead of both with an epilogue: the least is {fused:.2f}x", fused > 1)


def scratch_megabytes(case):
    """Beyond the results, on a new thread alone, so that its own scratch memory is counted."""
    with nbops.flags_guard({"num_threads": 1}), ThreadPoolExecutor(1) as new_thread:
        host_memory.release()  # or blocks from earlier calls would go uncounted
        tracemalloc.start()
        results = new_thread.submit(case.ours).result()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    owners = [x if x.base is None else x.base for x in results if x is not None]
    return (peak - sum(owner.nbytes for owner in owners)) / 1e6


def scaling(report, arguments):
    batches = (1, 3) if arguments.quick else (8, 24, 80)
    rows, time_growth, scratch_growth = [], [], []
    for layer in chosen_layers(arguments, batches[0], SCALING_LAYERS):
        cases = {batch: Backward(layer.resized(n=batch)) for batch in batches}
        times = race({batch: case.ours for batch, case in cases.items()}, arguments.repeats)
        scratch = [scratch_megabytes(case) for case in cases.values()]
        for batch, milliseconds, megabytes in zip(batches, times, scratch, strict=True):
            rows.append([layer.name, batch, milliseconds, milliseconds / batch, megabytes])
        time_growth.append(times[-1] / times[0])
        scratch_growth.append(scratch[-1] / scratch[0])
    headers = ["layer", "batch", "ms", "ms per image", "scratch MB on one thread"]
    report.table("The fused backward as the batch grows", rows, headers)
    growth = batches[-1] / batches[0]
    for what, worst in (("time", max(time_growth)), ("scratch memory", max(scratch_growth))):
        claim = f"{what} grows no faster than the batch: at most {worst:.2f}x for {growth:g}x"
        report.target(claim, worst <= growth)


SECTIONS = {"backward": backward, "gemm": gemm, "scaling": scaling}


def blocks_from(text):
    algorithm, *sizes = text.split(",")
    return CpuConfig(algorithm, *map(int, sizes))


def main():
    options = parser(__doc__)
    options.add_argument("--section", choices=SECTIONS, help="run only this; saves nothing")
    options.add_argument("--layer", help="run only this, such as layer3.1.conv2; saves nothing")
    options.add_argument(
        "--blocks", type=blocks_from, help="force ALGORITHM,ROWS,COLUMNS,DEPTH; saves nothing"
    )
    options.add_argument("--threads", type=int, default=threads.count())
    options.add_argument("--repeats", type=int, default=21, help="turns; GEMM takes thrice as many")
    arguments = options.parse_args()
    if arguments.quick:
        arguments.repeats = 1
    if arguments.blocks:
        force(arguments.blocks)

    torch.set_num_threads(arguments.threads)
    threadpoolctl.threadpool_limits(arguments.threads, "blas")
    nbops.set_flags({"num_threads": arguments.threads})
    partial = arguments.quick or arguments.section or arguments.layer or arguments.blocks
    report = Report("The cpu device", packages=["numpy", "numba", "torch"], quick=bool(partial))
    report.text(f"float32, on {arguments.threads} threads each. Medians of interleaved runs.")
    only = arguments.section or (arguments.layer and "backward")
    for name, section in SECTIONS.items():
        if only in (None, name):
            section(report, arguments)
    report.save()


def force(blocks):
    """Use these blocks for every problem that their algorithm can compute."""
    usual = config.default
    config.default = lambda p: blocks if blocks.algorithm in config.algorithms(p) else usual(p)


if __name__ == "__main__":
    main()

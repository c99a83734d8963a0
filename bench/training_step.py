"""What binds each launch of a ResNet-50 training step, as planned for an H100

A compiled step at batch 256 in float16, with loss scaling and SGD. Real CuPy makes the launches on
an emulated GPU that runs none of them. These are counts from the plans and the machine code, and
the least time that each resource allows. Nothing here ran on a GPU, and no figure is a speed.

- **Clocks** are for one step of the main loop. The producer's are the stall counts of the loader's
  loop, or of the transformer's if that is longer. The epilogue is a warp's instructions for a tile.
- **DRAM** is the distinct bytes that a launch reads and writes, workspace included, as if L2 kept
  nothing between launches. **L2** adds each tile that is loaded again.
- **Binds** is the longest of the tensor cores and the producer at 1.755 GHz, L2 at 8.4 TB/s, and
  DRAM at 3.0 TB/s. **Least µs** is that time: a lower bound, by those rates.
- **Fill** is the share of all waves' tiles that is real work, with the last wave counted as full.
- The backward is all from the last block's output to the last weight gradient, so the head counts.
- CuPy's threads are counted before the optimiser. In that, CuPy transposes one weight gradient.
- The unfused step is compiled in the same way, with batch norm and pooling on their own kernels.
- The backward's limit is 46 GB, not 40, as [the fold loses accuracy](fold_accuracy.md).
"""

import functools
from collections import Counter
from dataclasses import replace

import _counts
import _dry_step
import _plans
from _common import in_new_process, run_page
from _dry_step import H100

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.pages import Page
from nbops.benchmark.results import OURS, Row
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.gpu_plans import planned
from nbops.kernels.problems import ConvProblem, ElementwiseProblem
from nbops.kernels.search.requests import ConvRequest, GemmRequest

BATCH = 256
SQUARES = range(1024, 8193, 512)
SMALLEST_ACTIVATION = BATCH * 1000  # the logits


@functools.cache
def recorded(variant, quick):
    size, depths = (32, (1,)) if quick else (224, (3, 4, 6, 3))
    return in_new_process(_dry_step.record, variant, (BATCH, size, size, 3), depths)


def bytes_of(launch):
    return _counts.footprint(launch.step) if launch.step else launch.generated_bytes or 0


def whole_steps(settings):
    """The whole step"""
    for variant in (OURS, "unfused"):
        yield Case(variant, functools.partial(count_step, variant, settings.quick))


def count_step(variant, quick):
    recording = recorded(variant, quick)
    launches = recording.launches
    names = [launch.name for launch in launches]
    last_norm = max(
        i for i, name in enumerate(names) if name in ("scale_bias_add_relu", "normalise")
    )
    head = last_norm + 1
    optimiser = len(names) - names[::-1].index("convert_each") - 1
    parts = launches[:head], launches[head:optimiser], launches[optimiser:]
    facts = {"launches": recording.replayed, "graphs": recording.graphs}
    facts["CuPy's"] = sum(launch.is_cupys for launch in launches)
    before_sgd = (x.threads for x in launches[:optimiser] if x.is_cupys)
    facts["their most threads"] = max(before_sgd, default=0)
    for name, part in zip(("forward", "backward", "optimiser"), parts, strict=True):
        facts[f"{name} GB"] = sum(map(bytes_of, part)) / 1e9
    return Row(facts=facts)


def products(settings):
    """Its tiled launches"""
    steps = [x.step for x in recorded(OURS, settings.quick).launches if x.step and x.step.product]
    alike = {}
    for step in steps:
        product = step.product
        name = f"{step.name} {product.m}x{product.n}x{product.k}"
        alike.setdefault((name, step.config, _counts.footprint(step)), []).append(step)
    for (name, *_), group in alike.items():
        yield Case(name, functools.partial(count_product, group[0], len(group)))


def tile_of(step):
    config = step.config
    notes = [f"split {config.split_k}"] * (config.split_k > 1) + ["cluster"] * (config.cluster > 1)
    return " ".join([f"{config.tile[0]}x{config.tile[1]}", *notes])


def count_product(step, count):
    code, limits = step.code(H100), _counts.limits(step, H100)
    loops = _counts.loops(code)
    facts = {
        "launches": count,
        "tile": tile_of(step),
        "tensor clocks": _counts.tensor_clocks(step.config),
        "producer clocks": loops.producer_clocks,
        "epilogue": loops.epilogue_instructions,
        "fused": "yes" if step.product.finisher else None,
        "ping-pong": "yes" if step.kernel.teams > 1 else None,
        "L2 MB": _counts.l2_bytes(step) / 1e6,
        "DRAM MB": _counts.footprint(step) / 1e6,
        "fill": _counts.wave_fill(step, H100),
        "binds": limits.binding,
        "least µs": 1e6 * max(limits),
    }
    return Row(facts=facts)


def others(settings):
    """Its other launches, all bound by DRAM or by their latency"""
    alike = {}
    for launch in recorded(OURS, settings.quick).launches:
        if not (launch.step and launch.step.product):
            alike.setdefault("CuPy's" if launch.is_cupys else launch.name, []).append(launch)
    for name, group in alike.items():
        facts = {"launches": len(group), "DRAM MB": sum(map(bytes_of, group)) / 1e6}
        yield Case(name, functools.partial(Row, facts=facts))


def confirmation(settings):
    """The same kernels on emulator:sm_90, at batch 2"""
    alike = {}
    for call in recorded(OURS, settings.quick).calls:
        alike.setdefault(call[0].name, []).append(call)
    return [Case(name, functools.partial(confirm, calls)) for name, calls in alike.items()]


def at_batch_2(operation, problem, layouts, configs):
    def shrunk(name, parameter, layout):
        shape, *rest = layout
        has_batch = (parameter.axes or "n")[0] in "n*" and len(shape) == 4
        return ((2, *shape[1:]) if has_batch else shape, *rest)

    if isinstance(problem, ConvProblem):
        problem = replace(problem, geometry=replace(problem.geometry, n=2))
    elif isinstance(problem, ElementwiseProblem):
        problem = replace(problem, shape=(2, *problem.shape[1:]))
    turns = iter(configs)
    return planned(
        operation, H100, lambda *_: next(turns), problem, operation.map(shrunk, layouts)
    )[0]


def confirm(calls):
    """Compare each launch's planned bytes with the emulator's count."""
    launches = []
    for plan in (at_batch_2(*call) for call in calls):
        launches += zip(plan.steps, _plans.emulate(plan), strict=True)
    failures = [
        f"{step.name}: {expected} bytes were planned, and {report.footprint_bytes} counted"
        for step, report in launches
        if (expected := _counts.footprint(step)) != report.footprint_bytes
    ]
    codes = {step.code(H100) for step, _ in launches}
    facts = {
        "launches": len(launches),
        "kernels": len(codes),
        "spilled or serialised": sum(code.flaw is not None for code in codes),
        "bank conflicts": sum(report.bank_conflicts for _, report in launches),
    }
    return Row(facts=facts, failures=failures)


def instructions(settings):
    """Warp instructions that emulator:sm_90 executes"""
    batch = 1 if settings.quick else 48
    geometry = ConvGeometry.parse((batch, 14, 14, 256), (256, 256, 3, 3), 1, 1)
    request = ConvRequest("fused_backward", geometry, "float16")
    yield Case(str(request), functools.partial(count_instructions, request))


def count_instructions(request):
    reports = _plans.emulate(_plans.plan(request, H100))
    executed = sum(sum(report.instructions.values()) for report in reports)
    return Row(facts={"for each MFLOP": executed / (2 * request.geometry.flops / 1e6)})


def squares(settings):
    """Square float16 GEMMs"""
    return [Case(str(size), functools.partial(count_square, size)) for size in SQUARES]


def count_square(size):
    (step, *_) = _plans.plan(GemmRequest(size, size, size, "float16"), H100).steps
    facts = {
        "tile": tile_of(step),
        "fill": _counts.wave_fill(step, H100),
        "L2 bytes / those of 128x128": _counts.operand_bytes(step) / (4 * size**3 / 128),
    }
    return Row(facts=facts)


def goals(steps, products, others, confirmed, instructions, squares):
    ours, unfused = (row.facts for row in steps)
    launches, graphs, threads = ours["launches"], ours["graphs"], ours["their most threads"]
    yield f"{launches} launches and copies, at most 450", launches <= 450
    yield f"all the activations' launches are in {graphs} graph", graphs == 1
    yield f"CuPy touches no activation: at most {threads} threads", threads < SMALLEST_ACTIVATION

    tiled = [row.facts for row in products]
    ratios = [x["producer clocks"] / x["tensor clocks"] for x in tiled if x["binds"] != "DRAM"]
    worst = max(ratios, default=0)
    yield (
        f"unless DRAM binds, the producer takes at most {worst:.2f} of the tensor clocks",
        worst < 1,
    )
    exposed = [x["epilogue"] for x in tiled if x["fused"] and not x["ping-pong"]]
    yield (
        f"{len(exposed)} fused epilogues are exposed, and none over 700 instructions",
        max(exposed, default=0) <= 700,
    )
    (rate,) = (row.facts["for each MFLOP"] for row in instructions)
    yield f"{rate:.0f} warp instructions for each MFLOP, at most 500", rate <= 500
    backward, share = ours["backward GB"], ours["backward GB"] / unfused["backward GB"]
    yield f"the backward is {backward:.1f} GB, at most 46", backward <= 46
    yield f"that is {share:.2f} of the unfused, at most 0.65", share <= 0.65

    fill = min(row.facts["fill"] for row in squares)
    yield f"square GEMMs fill at least {fill:.2f} of their waves, and should 0.85", fill >= 0.85
    l2 = max(row.facts["L2 bytes / those of 128x128"] for row in squares if int(row.case) >= 2048)
    yield f"from 2048 they draw at most {l2:.2f} of a 128x128 tile's bytes from L2", l2 <= 1
    totals = sum((Counter(row.facts) for row in confirmed), Counter())
    agree = not any(row.failures for row in confirmed)
    yield f"all {totals['launches']} launches touch the planned bytes", agree
    flaws = totals["spilled or serialised"] + totals["bank conflicts"]
    yield "no spills, serialisation or bank conflicts", not flaws


PAGE = Page(
    {
        "steps": whole_steps,
        "products": products,
        "others": others,
        "confirmation": confirmation,
        "instructions": instructions,
        "squares": squares,
    },
    goals,
    Settings("cpu", timed=False),
)

if __name__ == "__main__":
    run_page(__file__)

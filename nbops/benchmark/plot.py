"""Plot benchmark results: the speed-up over each peer, and a roofline."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from nbops.benchmark.environment import hardware
from nbops.benchmark.results import OURS, Limits, Results, Table
from nbops.errors import import_extra
from nbops.runtime.cache.files import write_atomically

_FORMATS = (".png", ".svg", ".pdf")
_INCHES_PER_BAR = 0.16
_INCHES_AROUND_BARS = 1.1
_ROOFLINE_INCHES = 4.2
_CLEAR_OF_THE_LINE = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def require_drawable(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"the plot's file must end in {', '.join(_FORMATS)}, got {path}")
    import_extra("matplotlib", "bench")


def draw(results: Results, path: Path) -> None:
    timed = [table for table in results.tables if table.timed_rows and table.suite != "limits"]
    compared = [table for table in timed if table.peers]
    limits = results.limits(timed[0].device) if timed else None
    heights = [_bars_height(table) for table in compared] + [_ROOFLINE_INCHES] * bool(limits)
    if not heights:
        raise ValueError("there is nothing to plot: no suite was timed beside a peer or the limits")
    figure = import_extra("matplotlib.figure", "bench").Figure(
        (9, sum(heights) + 0.4), layout="constrained"
    )
    figure.suptitle(f"nbops on {hardware(results.environment)}, {timed[0].dtype}")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    peers = list(dict.fromkeys(peer for table in compared for peer in table.peers))
    for axes, table in zip(panels, compared, strict=False):
        _draw_speedups(axes, table, peers)
    if limits:
        _draw_roofline(panels[-1], timed, limits)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, picture.getvalue())


def _bars_height(table: Table) -> float:
    return _INCHES_AROUND_BARS + _INCHES_PER_BAR * len(table.timed_rows) * (len(table.peers) + 0.3)


def _draw_speedups(axes: Any, table: Table, all_peers: list[str]) -> None:
    rows, thickness = table.timed_rows, 0.8 / len(table.peers)
    for slot, peer in enumerate(table.peers):
        places = [place for place, row in enumerate(rows) if peer in row.timings]
        bars = axes.barh(
            np.add(places, (slot + 0.5) * thickness - 0.4),
            [rows[place].speedup(peer) for place in places],
            thickness,
            label=peer,
            color=f"C{all_peers.index(peer)}",
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2, bbox=_CLEAR_OF_THE_LINE)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.case for row in rows], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.tick_params(labelsize=8)
    axes.set_title(table.title, fontsize=10, loc="left")
    axes.set_xlabel("peer's time / nbops's time (above 1, nbops is faster)", fontsize=8)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_roofline(axes: Any, tables: list[Table], limits: Limits) -> None:
    ridge = limits.flops / limits.bytes_per_second
    intensities = [ridge]
    for index, table in enumerate(tables):
        rows = [row for row in table.timed_rows if row.flops and row.bytes]
        x = [row.flops / row.bytes for row in rows]
        y = [row.flops / row.timings[OURS].seconds / 1e9 for row in rows]
        if rows:
            marker = "os^Dv"[index % 5]
            axes.plot(x, y, marker, color=f"C{index + 4}", alpha=0.8, label=table.suite)
        intensities += x
    roof = np.array([min(intensities) / 2, ridge, max(intensities) * 2])
    rates = np.minimum(roof * limits.bytes_per_second, limits.flops) / 1e9
    label = f"{limits.bytes_per_second / 1e9:,.0f} GB/s,\n{limits.flops / 1e9:,.0f} GFLOP/s"
    axes.loglog(roof, rates, color="black", label=label)
    ticker = import_extra("matplotlib.ticker", "bench")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.tick_params(labelsize=8)
    axes.margins(y=0.15)
    axes.grid(which="both", alpha=0.2)
    axes.set_title("Roofline, with the limits measured in this run", fontsize=10, loc="left")
    axes.set_xlabel("FLOPs per byte that must move", fontsize=8)
    axes.set_ylabel("GFLOP/s", fontsize=8)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

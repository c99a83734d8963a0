"""A row of the offline file, and the config that it stands for.

Our ``algoId`` reads 9, loop, precision, layout: one decimal digit each. ``customOption`` reads
band, stages (two digits, 00 if ``stages`` already says), warps along M, warps along N.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.search.offline.cublaslt_ids import STAGE_IDS, STAGES, TILE_IDS, TILES
from nbops.kernels.search.requests import ALWAYS_K_MAJOR, LAYOUTS, PRECISIONS, GemmRequest

FIELDS = (
    *("M", "K", "N", "algoId", "swizzle", "customOption", "tile"),
    *("splitK_val", "reductionScheme", "stages", "workspaceSize", "time"),
)
_OUR_ALGORITHMS = range(9000, 10000)
_LOOPS = (("mma", 1), ("fma", 1), ("wgmma", 1), ("wgmma", 2))  # and clusters; stored by position
_SUMMED_AT_COMPUTE_PRECISION = 2  # cuBLASLt's name for how our split-K reduces
_REDUCTION_MASK = 7
_SWIZZLED_BAND = 8  # cuBLASLt does not say what its swizzle is


class BadField(ValueError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"field {name}: {reason}")


class Origin(NamedTuple):
    device: str
    kernel_version: str


class PartialConfig(NamedTuple):
    """What a row says of a config. None is left to the cost model."""

    tile_m: int | None
    tile_n: int | None
    tile_k: int | None
    stages: int | None
    split_k: int
    band: int


@dataclass(frozen=True)
class OfflineRow:
    m: int
    k: int
    n: int
    algorithm: int
    swizzle: int
    option: int
    tile: int
    split_k: int
    reduction: int
    stages: int
    workspace_bytes: int
    milliseconds: float  # 0 if modelled
    origin: Origin | None = None  # only rows of ours have one
    note: str = ""
    line: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        for name, size in (("M", self.m), ("K", self.k), ("N", self.n)):
            if size < 1:
                raise BadField(name, f"expected 1 or more, got {size}")
        if self.swizzle > 1:
            raise BadField("swizzle", f"expected 0 or 1, got {self.swizzle}")
        if self.reduction > _REDUCTION_MASK:
            raise BadField("reductionScheme", f"expected 0 to 7, got {self.reduction}")
        for name, number, known in (("tile", self.tile, TILES), ("stages", self.stages, STAGES)):
            if number not in known and (number or self.is_ours):
                raise BadField(name, f"{number} is not one of cuBLASLt's ids")
        if self.is_ours:
            self._check_our_digits()

    def _check_our_digits(self) -> None:
        tables = _LOOPS, PRECISIONS, LAYOUTS
        if any(digit >= len(table) for digit, table in zip(self._digits, tables, strict=True)):
            raise BadField("algoId", f"{self.algorithm} names no loop, dtype and layout of nbops")
        if 0 in self._warps or not self.partial_config.stages:
            raise BadField("customOption", f"{self.option} does not give the warps and stages")

    @classmethod
    def of(
        cls,
        request: GemmRequest,
        config: TileConfig,
        workspace_bytes: int,
        seconds: float | None,
        origin: Origin,
    ) -> "OfflineRow":
        tile_m, tile_n, tile_k = config.tile
        layout = "nt" if request.precision in ALWAYS_K_MAJOR else request.layout
        digits = _LOOPS.index((config.loop, config.cluster)), PRECISIONS.index(request.precision)
        has_id = (tile_k, config.stages) in STAGE_IDS
        stages = 0 if has_id else config.stages
        return cls(
            m=request.m,
            k=request.k,
            n=request.n,
            algorithm=_OUR_ALGORITHMS[100 * digits[0] + 10 * digits[1] + LAYOUTS.index(layout)],
            swizzle=int(config.band > 1),
            option=10000 * config.band + 100 * stages + 10 * config.warps[0] + config.warps[1],
            tile=TILE_IDS[tile_n, tile_m],
            split_k=config.split_k,
            reduction=_SUMMED_AT_COMPUTE_PRECISION if config.split_k > 1 else 0,
            stages=STAGE_IDS[tile_k, config.stages if has_id else None],
            workspace_bytes=workspace_bytes,
            milliseconds=float(f"{1e3 * (seconds or 0):.6g}"),
            origin=origin,
        )

    def __str__(self) -> str:
        numbers = (
            *(self.m, self.k, self.n, self.algorithm, self.swizzle, self.option, self.tile),
            *(self.split_k, self.reduction, self.stages, self.workspace_bytes),
            self.milliseconds or 0,
        )
        return ",".join(map(str, numbers)) + (f" # {self.note}" if self.note else "")

    @property
    def is_ours(self) -> bool:
        return self.algorithm in _OUR_ALGORITHMS

    @property
    def family(self) -> tuple[str, str, int, int]:
        """Precision, layout, K and N: what a product must share with the row."""
        if not self.is_ours:
            return "int8", "nt", self.k, self.n
        _, precision, layout = self._digits
        return PRECISIONS[precision], LAYOUTS[layout], self.k, self.n

    @property
    def partial_config(self) -> PartialConfig:
        tile_n, tile_m = TILES.get(self.tile, (None, None))
        tile_k, stages = STAGES.get(self.stages, (None, None))
        band = _SWIZZLED_BAND
        if self.is_ours:
            stages, band = stages or self.option // 100 % 100, self.option // 10000
        split_k = max(self.split_k, 1)
        return PartialConfig(tile_m, tile_n, tile_k, stages, split_k, max(band * self.swizzle, 1))

    @property
    def config(self) -> TileConfig | None:
        """The exact config of a row of ours."""
        tile_m, tile_n, tile_k, stages, split_k, band = self.partial_config
        if not (self.is_ours and tile_m and tile_n and tile_k and stages):
            return None
        loop, cluster = _LOOPS[self._digits[0]]
        return TileConfig(
            (tile_m, tile_n, tile_k), self._warps, stages, split_k, band, loop, "file", cluster
        )

    @property
    def _digits(self) -> tuple[int, int, int]:
        return self.algorithm // 100 % 10, self.algorithm // 10 % 10, self.algorithm % 10

    @property
    def _warps(self) -> tuple[int, int]:
        return self.option // 10 % 10, self.option % 10

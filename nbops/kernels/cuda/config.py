"""The tile config of a GEMM or convolution launch on a GPU."""

from dataclasses import dataclass, field

LOOPS = ("mma", "fma", "wgmma")


@dataclass(frozen=True)
class TileConfig:
    """Tile, warps, stages and split-K. Split-K sums in a fixed order, so results repeat."""

    tile: tuple[int, int, int]  # M, N, K
    warps: tuple[int, int] = (2, 2)  # along M and N
    stages: int = 4
    split_k: int = 1
    band: int = 8  # tile rows that advance together; 1 is row-major order
    loop: str = "mma"  # mma.sync, plain multiply-adds, or Hopper's wgmma
    source: str = field(default="caller", compare=False)  # who chose it

    def __str__(self) -> str:
        tile, warps = "x".join(map(str, self.tile)), "x".join(map(str, self.warps))
        return (
            f"{self.loop} {tile}, {warps} warps, {self.stages} stages, "
            f"split {self.split_k}, band {self.band}"
        )

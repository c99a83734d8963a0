"""The tile config of a GEMM or convolution launch on a GPU."""

from dataclasses import dataclass, field, replace

LOOPS = ("mma", "fma", "wgmma")
#: What the wgmma loop can do without, on a GPU where it fails its self-test.
FEATURES = ("im2col", "multicast", "TMA stores", "ping-pong")


@dataclass(frozen=True)
class TileConfig:
    """Tile, warps, stages and split-K. Split-K sums in a fixed order, so results repeat."""

    tile: tuple[int, int, int]  # M, N, K
    warps: tuple[int, int] = (2, 2)  # along M and N; wgmma's warpgroups play ping-pong with (4, 1)
    stages: int = 4
    split_k: int = 1
    band: int = 8  # tile rows that advance together; 1 is row-major order
    loop: str = "mma"  # mma.sync, plain multiply-adds, or Hopper's wgmma
    source: str = field(default="caller", compare=False)  # who chose it
    cluster: int = 1  # blocks, one above the other, that share each tile of B by multicast
    avoids: tuple[str, ...] = ()  # features

    def avoiding(self, failed: tuple[str, ...]) -> "TileConfig":
        return replace(self, avoids=tuple(x for x in FEATURES if x in (*self.avoids, *failed)))

    def __str__(self) -> str:
        tile, warps = "x".join(map(str, self.tile)), "x".join(map(str, self.warps))
        clusters = f", clusters of {self.cluster}" * (self.cluster > 1)
        return (
            f"{self.loop} {tile}, {warps} warps, {self.stages} stages, "
            f"split {self.split_k}, band {self.band}{clusters}"
        )

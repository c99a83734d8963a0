"""The numbers that cuBLASLt gives to tile sizes and pipeline depths."""

import itertools


def _tiles() -> list[tuple[int, int]]:
    """``cublasLtMatmulTile_t`` from 1: an irregular list, two sweeps, and another list."""

    def parse(names: str) -> list[tuple[int, int]]:
        pairs = (name.partition("x") for name in names.split())
        return [(int(first), int(second)) for first, _, second in pairs]

    oldest = parse(
        "8x8 8x16 16x8 8x32 16x16 32x8 8x64 16x32 32x16 64x8 32x32 32x64 64x32 32x128 64x64 128x32 "
        "64x128 128x64 64x256 128x128 256x64 64x512 128x256 256x128 512x64 64x96 96x64 96x128 "
        "128x160 160x128 192x128 128x192 128x96 32x256 256x32"
    )
    fine, coarse = range(8, 769, 8), range(64, 769, 64)
    wide = [(x, y) for x, y in itertools.product(fine, coarse) if x * y <= 128 * 384]
    tall = [(x, y) for x, y in itertools.product(coarse, fine) if x * y <= 256 * 256]
    newest = parse(
        "256x512 256x1024 512x512 512x1024 4x1 8x1 16x1 24x1 32x1 40x1 48x1 64x1 128x1 192x1 256x1"
    )
    return list(dict.fromkeys([*oldest, *wide, *tall, *newest]))


#: (along N, along M): Paddle hands cuBLASLt the transposed product. 0 means undefined.
TILES = dict(enumerate(_tiles(), 1))

#: ``cublasLtMatmulStages_t`` as (depth along K, stages). None leaves the count open.
STAGES: dict[int, tuple[int, int | None]] = {
    **dict(enumerate(itertools.product((16, 32, 64, 128), range(1, 7)), 1)),
    25: (32, 10),
    26: (8, 4),
    27: (16, 10),
    28: (8, 5),
    31: (8, 3),
    **{32 + i: (depth, None) for i, depth in enumerate((8, 16, 32, 64, 128, 256, 768))},
}

TILE_IDS = {tile: number for number, tile in TILES.items()}
STAGE_IDS = {stages: number for number, stages in STAGES.items()}

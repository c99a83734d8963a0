"""Thread block clusters: their barrier, and addresses in another block's shared memory."""

from nbops.emulator.geometry import RANK_SHIFT
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction, no_effect
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Group


def in_rank(address: Array, rank: Array | int) -> Array:
    """The same place in the shared memory of the block with this rank."""
    return address % (1 << RANK_SHIFT) | rank << RANK_SHIFT


@instruction("mapa.shared::cluster.u32")
def map_address(op: Decoder) -> Step:
    op.needs(90)
    return op.compute(in_rank, "u32", "u32", "u32")


@instruction("barrier.cluster.arrive", "barrier.cluster.wait")
def barrier(op: Decoder) -> Step:
    """A relaxed arrival counts as a release: it is meant to follow ``fence.mbarrier_init``."""
    op.needs(90)
    op.take("aligned")
    op.take("release", "relaxed", "acquire")

    def arrive(registers: Registers, group: Group) -> None:
        group.batch.barriers.arrive_in_cluster(group.lanes)

    def wait(registers: Registers, group: Group) -> None:
        group.batch.barriers.wait(group.lanes, in_cluster=True)

    return arrive if op.name.endswith("arrive") else wait


@instruction("fence.mbarrier_init.release.cluster")
def fence_initialization(op: Decoder) -> Step:
    op.needs(90)
    return no_effect

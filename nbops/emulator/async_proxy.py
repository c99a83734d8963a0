"""What wgmma and the tensor memory accelerator share: the swizzle, and reads that take time."""

from typing import TYPE_CHECKING

from nbops.emulator.clocks import IN_BLOCK, PENDING
from nbops.emulator.dtypes import Array
from nbops.emulator.inflight import Finish
from nbops.emulator.lanes import THREAD_BITS, Lanes
from nbops.emulator.races import Access
from nbops.emulator.site import Site

if TYPE_CHECKING:
    from nbops.emulator.batch import Batch

CHUNK = 16


def swizzled(address: Array, width: Array | int) -> Array:
    """XOR the number of a 16-byte chunk with that of its 128-byte line. Width 16 does nothing."""
    return address ^ (address >> 3 & width - CHUNK)


def start_reading(batch: "Batch", site: Site, access: Access, issuers: Lanes) -> Finish:
    """Check a read of shared memory, and keep writers out until the result is called."""
    shared, key = batch.shared, object()
    stamp = batch.stamp(site) | PENDING
    shared.shadow.check_read(batch, access, stamp, by_proxy=True)
    shared.shadow.pending_reads[key] = (access, stamp)

    def finish(lanes: Lanes, actor: int | None) -> None:
        shared.note_sync(lanes.mask)
        done, _ = shared.shadow.pending_reads.pop(key, (None, 0))
        if done is not None and lanes is not issuers:
            rows = (done.threads >> THREAD_BITS) % len(lanes.mask)
            chosen = lanes.mask[rows, done.threads & IN_BLOCK]
            if not chosen.all():
                shared.shadow.pending_reads[key] = (done.select(~chosen), stamp)
                done = done.select(chosen) if chosen.any() else None
        if done is not None:
            shared.shadow.remember_read(batch, done, batch.stamp(site))

    return finish

"""The async proxy of wgmma and TMA: swizzled addresses and asynchronous shared-memory reads."""

from nbops.emulator.checks.clocks import PENDING
from nbops.emulator.checks.races import Access
from nbops.emulator.checks.site import Site
from nbops.emulator.lanes import IN_BLOCK, THREAD_BITS, Lanes
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Batch
from nbops.emulator.sync.inflight import Finish

CHUNK = 16


def swizzled(address: Array, width: Array | int) -> Array:
    """XOR the number of a 16-byte chunk with that of its 128-byte line. Width 16 does nothing."""
    return address ^ (address >> 3 & width - CHUNK)


def start_reading(batch: Batch, site: Site, access: Access, issuers: Lanes) -> Finish:
    """Start an asynchronous read. A write races with it until the returned function is called."""
    shared, clocks, key = batch.shared, batch.clocks, object()
    stamp = clocks.stamp(site) | PENDING
    shared.shadow.check_read(clocks, access, stamp, by_proxy=True)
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
            shared.shadow.remember_read(clocks, done, clocks.stamp(site))

    return finish

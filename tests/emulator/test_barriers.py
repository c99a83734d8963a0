"""Barriers after threads have exited, and loops that never end."""

import numpy as np
import pytest
from numba import cuda, int32

from nbops.emulator import KernelFault
from tests.emulator.numba_kernels import launch, run_text


def counts_after_returns(counts):
    t = cuda.threadIdx.x
    if t >= 96:
        return
    counts[0, t] = cuda.syncthreads_count(1)
    if t >= 64:
        return
    counts[1, t] = cuda.syncthreads_count(1)


def shrinking_tree_sum(x, total):
    staged = cuda.shared.array(256, int32)
    t = cuda.threadIdx.x
    staged[t] = x[cuda.grid(1)]
    half = 128
    while half:
        if t >= half:
            return
        cuda.syncthreads()
        staged[t] += staged[t + half]
        half //= 2
    total[cuda.blockIdx.x] = staged[0]


def test_a_barrier_counts_those_who_are_left():
    counts = np.zeros((2, 128), np.int32)
    launch(counts_after_returns, 1, 128, counts)
    np.testing.assert_equal(counts, [[96] * 96 + [0] * 32, [64] * 64 + [0] * 64])


def test_a_tree_sum_whose_threads_return_has_no_race():
    x, total = np.arange(768, dtype=np.int32), np.zeros(3, np.int32)
    launch(shrinking_tree_sum, 3, 256, x, total)
    np.testing.assert_equal(total, x.reshape(3, -1).sum(1))


ROUNDS = 5
# Each gives %r5 from the votes in %q1, as NumPy does from a block's votes and voters.
FORMS = {
    "bar.sync 0; mov.u32 %r5, 0;": lambda votes, voters: 0,
    "barrier.sync 3; mov.u32 %r5, 0;": lambda votes, voters: 0,
    "bar.red.popc.u32 %r5, 0, %q1;": lambda votes, voters: votes,
    "barrier.red.popc.u32 %r5, 2, !%q1;": lambda votes, voters: voters - votes,
    "bar.red.and.pred %q2, 0, %q1; selp.u32 %r5, 1, 0, %q2;": lambda votes, voters: votes == voters,
    "bar.red.or.pred %q2, 1, %q1; selp.u32 %r5, 1, 0, %q2;": lambda votes, voters: votes > 0,
}
# In round %r0 a thread posts a number and may exit. The rest meet, and read their mirror's number.
ROUND = """
    mad.lo.u32 %r2, %r0, {width}, %t; mad.lo.u32 %r3, %r2, 4, %s; st.shared.b32 [%r3], %r2;
    setp.eq.u32 %q0, %r1, %r0; {leave}
    mad.lo.u32 %r4, %b, {rounds} * {width}, %r2; mad.wide.u32 %d1, %r4, 4, %p1;
    ld.global.b32 %r6, [%d1]; setp.ne.u32 %q1, %r6, 0;
    {form}
    mad.lo.u32 %r3, %r0, {width}, %r7; mad.lo.u32 %r3, %r3, 4, %s;
    setp.ge.u32 %q3, %r8, %r0; mov.u32 %r6, 0; @%q3 ld.shared.b32 %r6, [%r3];
    mad.lo.u32 %r5, %r6, 1000, %r5; st.global.b32 [%d1], %r5;
    add.u32 %r0, %r0, 1;"""
START = """
    mul.lo.u32 %r9, %b, {width}; mad.wide.u32 %d2, %r9, 4, %p0; sub.u32 %r7, {last}, %t;
    mad.wide.u32 %d0, %t, 4, %d2; ld.global.b32 %r1, [%d0];
    mad.wide.u32 %d0, %r7, 4, %d2; ld.global.b32 %r8, [%d0]; mov.u32 %r0, 0;"""


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(60, 2000))]
)
def test_every_barrier_after_any_exits(seed):
    rng = np.random.default_rng(seed)
    blocks, width = rng.integers(1, 4), rng.choice([20, 32, 64, 100, 128])
    # Threads leave singly, by warps or by blocks, and blocks do so alike or each in its own way.
    together, rows = rng.choice([1, 16, 32, width]), rng.choice([1, blocks])
    last_round = rng.integers(0, ROUNDS + 2, (rows, width), np.int32)
    last_round = last_round[np.arange(blocks) % rows][:, np.arange(width) // together].copy()
    votes = rng.random((blocks, ROUNDS, width)) < rng.choice([0.01, 0.5, 0.99])
    is_loop = rng.integers(2)
    forms = rng.choice(list(FORMS), 1 if is_loop else ROUNDS).tolist()

    template = ROUND.replace("{rounds} * {width}", str(ROUNDS * width))
    leave = rng.choice(["@%q0 exit;", "@%q0 bra done;"])
    body = "\n".join(template.format(width=width, leave=leave, form=form) for form in forms)
    if is_loop:
        body = f"again: {body} setp.lt.u32 %q0, %r0, {ROUNDS}; @%q0 bra again;"
    found = votes.astype(np.int32)
    start = START.format(width=width, last=width - 1)
    run_text(f"{start} {body} done:", last_round, found, grid=blocks, block=width)

    for block, turn in np.ndindex(blocks, ROUNDS):
        stays = last_round[block] > turn
        tally = FORMS[forms[turn % len(forms)]](votes[block, turn, stays].sum(), stays.sum())
        posted = np.where(last_round[block] >= turn, turn * width + np.arange(width), 0)
        expected = np.where(stays, 1000 * posted[::-1] + tally, votes[block, turn])
        np.testing.assert_equal(found[block, turn], expected)


def test_a_barrier_with_a_size_follows_exits():
    body = """
        mad.wide.u32 %d0, %t, 4, %p0; setp.eq.u32 %q1, %t, %t;
        setp.ge.u32 %q0, %t, 96; @%q0 bra done; bar.red.popc.u32 %r0, 0, %q1;
        setp.ge.u32 %q0, %t, 64; @%q0 bra done; bar.red.popc.u32 %r1, 1, 64, %q1;
        mad.lo.u32 %r0, %r0, 100, %r1; st.global.b32 [%d0], %r0; done:"""
    counts = np.zeros(64, np.int32)
    run_text(body, counts, block=128)
    np.testing.assert_equal(counts, 9664)


def test_blocks_may_give_one_barrier_different_sizes():
    body = """
        setp.eq.u32 %q1, %t, %t; setp.lt.u32 %q0, %t, 32; setp.eq.u32 %q2, %b, 0; @%q0 bra early;
        @%q2 bra late; bar.red.popc.u32 %r0, 1, 96, %q1; bra report;
        late: setp.ge.u32 %q0, %t, 64; @%q0 exit; bar.red.popc.u32 %r0, 1, 64, %q1; bra report;
        early: @%q2 bar.red.popc.u32 %r0, 1, 64, %q1; @!%q2 bar.red.popc.u32 %r0, 1, 96, %q1;
        report: mad.wide.u32 %d0, %b, 4, %p0; st.global.b32 [%d0], %r0;"""
    counts = np.zeros(2, np.int32)
    run_text(body, counts, grid=2, block=96)
    np.testing.assert_equal(counts, [64, 96])
    with pytest.raises(KernelFault, match="disagree on the size"):
        run_text(body.replace("@%q2 bra late;", ""), counts, block=96)


OWN = "mad.lo.u32 %r0, %b, 64, %t; mad.wide.u32 %d0, %r0, 4, %p1; mad.lo.u32 %r1, %t, 4, %s;"
COUNT = "ld.global.b32 %r2, [%d0]; add.u32 %r2, %r2, 1; st.global.b32 [%d0], %r2;"
WHILE_UNSET = "ld.global.b32 %r3, [%p0]; setp.eq.u32 %q0, %r3, 0; @%q0 bra again;"
ENDLESS = [
    "again: bar.sync 0; bra again;",
    f"again: {COUNT} and.b32 %r2, %r2, 1; setp.eq.u32 %q0, %r2, 0; @%q0 bar.sync 0; bra again;",
    f"again: {COUNT} bar.sync 0; {WHILE_UNSET}",
    f"setp.ge.u32 %q0, %t, 40; @%q0 exit; again: bar.warp.sync -1; bar.sync 0; {WHILE_UNSET}",
    f"setp.ge.u32 %q0, %t, 32; @%q0 bra rest; again: {COUNT} {WHILE_UNSET} rest: bar.sync 0;",
    "again: atom.global.or.b32 %r3, [%p0], 0; bar.sync 0; setp.eq.u32 %q0, %r3, 0; @%q0 bra again;",
    """again: st.shared.b32 [%r1], %t; bar.sync 0; ld.shared.b32 %r2, [%s]; setp.eq.u32 %q1, %r2, 0;
    bar.red.or.pred %q0, 0, %q1; @%q0 bra again;""",
    f"""again: mov.u32 %r4, 0; inner: add.u32 %r4, %r4, 1; setp.lt.u32 %q1, %r4, 100;
    @%q1 bra inner; bar.sync 0; {WHILE_UNSET}""",
]


@pytest.mark.parametrize("loop", ENDLESS)
def test_an_endless_loop_is_stopped_long_before_max_steps(loop):
    flag, counts = np.zeros(1, np.int32), np.zeros(128, np.int32)
    with pytest.raises(KernelFault, match=r"runaway: .* this loop|runaway: this loop"):
        run_text(OWN + loop, flag, counts, grid=2, block=64, max_steps=10_000)


# Each keeps what ends it out of sight of its branch: in memory, a warp of its own, or the clock.
ENDS = "shr.u32 %r3, %r2, 10; setp.eq.u32 %q0, %r3, 0; @%q0 bra again;"
LONG = [
    f"again: {COUNT} bar.sync 0; {ENDS}",
    f"""mov.u32 %r4, 0; again: add.u32 %r4, %r4, 1; shr.u32 %r5, %r4, 10; st.shared.b32 [%r1], %r5;
    {COUNT} bar.sync 0; ld.shared.b32 %r3, [%r1]; setp.eq.u32 %q0, %r3, 0; @%q0 bra again;""",
    f"""setp.lt.u32 %q0, %t, 32; @%q0 bra again; wait: ld.volatile.global.b32 %r3, [%p0];
    setp.eq.u32 %q0, %r3, 0; @%q0 bra wait; exit;
    again: {COUNT} {ENDS} st.volatile.global.b32 [%p0], 1;""",
    f"""again: mov.u32 %r2, %clock; shr.u32 %r2, %r2, 3; {ENDS} st.global.b32 [%d0], 1024;""",
]


@pytest.mark.parametrize("loop", LONG)
def test_a_long_loop_is_not(loop):
    counts = np.zeros(64, np.int32)
    run_text(OWN + loop, np.zeros(1, np.int32), counts, block=64)
    np.testing.assert_equal(counts[:32], 1024)

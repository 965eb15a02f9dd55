"""Settings, reports and the ordering query."""

from jax_fa4._simulator import session
from tests.simulator.handwritten import STORE_R0, only, run, words
from tests.simulator.pipelines import SM100, THREADS


def test_events_are_ordered_by_synchronisation_and_not_by_execution():
    with session(trace=["tcgen05.st", "tcgen05.mma", "tcgen05.ld"]) as report:
        run(SM100, threads=THREADS)
    stores, (mma,), loads = (
        [event for event in report.events if event.opcode.startswith(f"tcgen05.{name}")]
        for name in ("st", "mma", "ld")
    )
    assert [event.warp for event in stores] == [0, 1, 2, 3]
    assert (mma.warp, mma.column, stores[0].column) == (4, 480, 496)
    assert all(store.happens_before(mma) and not mma.happens_before(store) for store in stores)
    assert len(loads) == 4 and all(mma.happens_before(load) for load in loads)
    assert stores[0].may_overlap(stores[1]) and loads[0].may_overlap(loads[3])


def test_work_after_an_arrive_is_not_ordered_by_it():
    first = only("eq warp, 0", "ex2.approx.f32 r0, r0; bar.arrive 1, 64; ex2.approx.f32 r0, r0;")
    second = only("eq warp, 1", "bar.sync 1, 64; ex2.approx.f32 r0, r0;")
    with session(trace=["ex2"]) as report:
        run(first + second, threads=64)
    before, after, other = report.events
    assert before.happens_before(other) and before.happens_before(after)
    assert after.may_overlap(other)


def test_a_report_counts_the_work_of_each_unit():
    with session() as report:
        run(SM100 + "\n" + only("lt tid, 40", "ex2.approx.f32 r0, r0;"), threads=THREADS)
    # The copy and B, then a row of banks for the allocation, each mbarrier and each warp's load.
    assert report.work == (2 * 128 * 16 * 16, 40, 8192 + 16 * 16 * 2 + 128 * (1 + 3 + 5))


def test_a_report_has_the_launch_and_the_forms():
    with session(relax=["global_races"]) as report:  # Both blocks write the same y.
        run(SM100, threads=THREADS, blocks=2)
    (launch,) = report.launches
    assert (launch.blocks, launch.threads) == ((2, 1, 1), (THREADS, 1, 1))
    assert launch.dynamic_shared_bytes == 32768
    assert [len(parameter) for parameter in launch.parameters] == [8, 8, 128, 128]
    assert "tcgen05.mma: A in tensor memory" in report.forms
    assert "tcgen05.ld.sync.aligned.32x32b.b32" in report.forms


def test_the_sm_count_holds_for_its_session_only():
    body = f"mov.u32 r0, %nsmid; {STORE_R0}"
    with session(sm_count=7):
        with session(sm_count=132):
            assert words(run(body))[0] == 132
        assert words(run(body))[0] == 7


def test_a_seed_changes_the_order_of_warps_and_repeats_it():
    def order(seed):
        with session(seed=seed):
            y = run(f"@elected atom.global.add.u32 r0, [y+4096], 1; {STORE_R0}", threads=256)
        return list(words(y)[:256:32])

    assert order(1) == order(1) != order(0) == list(range(-1, 7))

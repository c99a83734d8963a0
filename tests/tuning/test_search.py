"""The search, on a made-up task with a made-up clock."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from nbops.errors import NbopsWarning
from nbops.runtime.devices import CPU, Device
from nbops.runtime.timer import Timing
from nbops.tuning import results, workers
from nbops.tuning import search as searching
from nbops.tuning.results import Key
from nbops.tuning.search import Rejected, SearchFailed, Task, search


class Toy(Task):
    """A candidate of size ``x`` takes ``1 + |x - 6|`` seconds; each timing uses one of budget."""

    device = CPU

    def __init__(self, faults=None, key=Key("toy", "device", "v1")):  # noqa: B008
        self.key, self.faults = key, faults or {}
        self.checked, self.timed = [], []

    def candidates(self):
        return [{"x": x} for x in range(10)]

    def check(self, settings):
        self.checked.append(settings["x"])
        if settings["x"] in self.faults:
            raise self.faults[settings["x"]]

    def calls(self, settings):
        return [lambda: settings["x"]]

    def timer(self, rivals, repeats):
        self.timed.append((rivals[0][0](), repeats))
        return [Timing(1 + abs(call() - 6), 0) for (call,) in rivals]

    def search(self, budget=1e6, **options):
        return search(self, budget, self.timer, **options)


def test_halving_finds_the_fastest_and_spends_its_time_on_the_leaders():
    toy = Toy()
    assert toy.search().best.settings == {"x": 6}
    assert toy.checked == list(range(10))
    rounds = {repeats: {x for x, r in toy.timed if r == repeats} for _, repeats in toy.timed}
    assert list(rounds) == [3, 6, 12, 24, 48, 49]
    assert rounds[6] == {4, 5, 6, 7, 8}
    assert rounds[49] == {6}


def test_a_lucky_first_time_does_not_win():
    toy = Toy()

    def noisy(rivals, repeats):
        first, *others = toy.timer(rivals, repeats)
        return [Timing(0.1, 0) if toy.timed[-1] == (9, 3) else first, *others]

    assert search(toy, 1e6, noisy).best.settings == {"x": 6}


def test_a_passing_load_picks_no_winner():
    toy = Toy()

    def loaded(rivals, repeats):
        load = 10 if rivals[0][0]() == 6 else 1
        return [Timing(each.seconds * load, 0) for each in toy.timer(rivals, repeats)]

    assert search(toy, 1e6, loaded).best.settings == {"x": 6}


@pytest.mark.parametrize("spread, winner", [(0.01, 6), (0.3, 0)])
def test_the_default_stays_unless_a_rival_wins_beyond_the_noise(spread, winner):
    def close(rivals, repeats):
        return [Timing(0.95 if call() == 6 else 1, spread) for (call,) in rivals]

    assert search(Toy(), 1e6, close).best.settings == {"x": winner}
    assert results.load(Toy().key).best.settings == {"x": winner}


def test_variants_of_the_leader_are_tried():
    toy = Toy()
    toy.candidates = lambda: [{"x": 0}, {"x": 4}]
    toy.variants = lambda settings: [{"x": settings["x"] + 1}]
    assert toy.search().best.settings == {"x": 5}


def test_a_wrong_or_broken_candidate_is_recorded_and_never_timed():
    toy = Toy({6: Rejected("off by 3"), 5: RuntimeError("launch failed")})
    result = toy.search()
    assert result.best.settings == {"x": 7}
    assert not {5, 6} & {x for x, _ in toy.timed}
    assert "off by 3" in results.load(toy.key).get({"x": 6}).failure


def test_if_all_fail_the_error_says_why_and_a_later_search_tries_again():
    with pytest.raises(SearchFailed, match="off by 3"):
        Toy(dict.fromkeys(range(10), Rejected("off by 3"))).search()
    assert Toy().search().best.settings == {"x": 6}


def test_a_fault_that_ends_the_context_is_blamed_on_its_candidate_alone():
    class Dead(Device):
        def synchronize(self):
            raise RuntimeError("illegal address")

    toy = Toy({2: RuntimeError("illegal address")})
    toy.device = Dead("dead")
    with pytest.raises(RuntimeError, match="illegal address"):
        toy.search()
    again = Toy()
    assert again.search().best.settings == {"x": 6}
    assert again.checked == list(range(3, 10))


def test_an_interrupted_search_resumes():
    with pytest.raises(KeyboardInterrupt):
        Toy({4: KeyboardInterrupt()}).search()
    again = Toy()
    assert again.search().best.settings == {"x": 6}
    assert again.checked == list(range(4, 10))


def test_a_finished_search_is_not_repeated_unless_asked():
    Toy({6: Rejected("out of memory")}).search()
    again = Toy()
    assert again.search().best.settings == {"x": 5}
    assert again.checked == again.timed == []
    assert again.search(afresh=True).best.settings == {"x": 6}
    assert results.load(again.key).best.settings == {"x": 6}


@pytest.mark.parametrize("changed", [{"device": "other"}, {"version": "v2"}, {"problem": "other"}])
def test_a_result_holds_only_under_its_whole_key(changed):
    Toy().search()
    other = Toy(key=Toy().key._replace(**changed))
    other.search()
    assert other.checked == list(range(10))


@pytest.mark.parametrize(("budget", "timings"), [(0, 1), (10, 11)])
def test_the_budget_is_kept_but_one_candidate_is_always_timed(monkeypatch, budget, timings):
    toy = Toy()
    monkeypatch.setattr(searching, "time", SimpleNamespace(monotonic=lambda: len(toy.timed)))
    assert toy.search(budget).measured
    assert len(toy.timed) == timings


def test_without_a_timer_the_first_right_candidate_is_modelled_until_one_is_measured():
    toy = Toy({0: Rejected("spills")})
    modelled = search(toy, 10, None)
    assert (modelled.best.settings, modelled.measured, toy.checked) == ({"x": 1}, None, [0, 1])
    assert toy.search().measured.settings == {"x": 6}
    results.save(toy.key, modelled)
    assert search(toy, 10, None).measured.settings == {"x": 6}


@pytest.mark.parametrize("damage", [b"", b'{"format": 1, "key"', b"\xff\xfe\x00"])
def test_a_damaged_entry_is_a_miss(cache, damage):
    Toy().search()
    (entry,) = cache.glob("tuning/*.json")
    entry.write_bytes(damage)
    assert not list(results.stored())
    assert Toy().search().best.settings == {"x": 6}


def test_an_unwritable_cache_warns_and_the_process_still_searches_only_once(cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(NbopsWarning, match="cannot write"):
        Toy().search()
    again = Toy()
    assert again.search().best.settings == {"x": 6}
    assert again.timed == []


def test_eight_processes_saving_under_one_key_lose_nothing(cache):
    script = (
        "import sys; from nbops.tuning.results import *\n"
        "for i in range(5):\n"
        "    result = Result(); result.add(Trial({'who': sys.argv[1], 'i': i}, 1.0, 3))\n"
        "    save(Key('p', 'd', 'v'), result)"
    )
    environment = os.environ | {"FLAGS_cache_dir": str(cache)}
    commands = ([sys.executable, "-c", script, str(who)] for who in range(8))
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0] * 8
    assert len(results.load(Key("p", "d", "v")).trials) == 40


def test_workers_outlive_a_failed_job_and_a_dead_process(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "spare_cores", lambda: 1)
    jobs = [
        workers.Job("raises", "os:rmdir", (str(tmp_path / "absent"),)),
        workers.Job("dies", "os:_exit", (3,)),
        workers.Job("chatters", "builtins:print", ("done",)),
        workers.Job("works", "os:mkdir", (str(tmp_path / "made"),)),
    ]
    with workers.pool() as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result(timeout=60)
        assert pool.submit(jobs[-1]) is None
    assert (tmp_path / "made").is_dir()


def test_workers_do_not_run_an_unguarded_script_again_nor_delay_its_exit(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from nbops.tuning import workers\n"
        "workers.spare_cores = lambda: 2\n"
        f"open({str(tmp_path / 'runs')!r}, 'a').write('x')\n"
        "with workers.pool() as pool:\n"
        "    pool.submit(workers.Job('slow', 'time:sleep', (600,)))\n"
        "    pool.submit(workers.Job('quick', 'os:getpid', ())).result()\n"
    )
    subprocess.run([sys.executable, script], check=True, timeout=120)
    assert (tmp_path / "runs").read_text() == "x"

"""Ranks as threads: file locks keep threads apart just as they do processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobkit.errors import CorruptError, StagingError
from jobkit.staging import barrier
from jobkit.staging.locks import try_lock
from jobkit.staging.options import Outcome
from jobkit.staging.ranks import RankInfo
from jobkit.storage.progress import Meter
from tests.support.waiting import wait_until

pytestmark = pytest.mark.container


class Rank:
    def __init__(self, folder, number, job="job", scheduler=False):
        self.calls, self.notices, self.phases = [], [], []
        self.meter = Meter("data", lambda progress: self.phases.append(progress.phase), self.notices.append)
        self.barrier = barrier.Barrier(
            str(folder), "request", RankInfo(number, number, scheduler, job), self.meter
        )

    def cross(self, copy=lambda: None, name="new", claim=lambda _: True):
        def work(may_copy):
            self.calls.append(may_copy)
            if not may_copy:
                return None
            copy()
            return Outcome(name, 1, 1, "", copied_files=1)

        return self.barrier.cross(work, claim)

    def start(self, *arguments):
        pool = ThreadPoolExecutor(1)
        future = pool.submit(self.cross, *arguments)
        pool.shutdown(wait=False)
        return future

    def start_waiting(self, *arguments):
        future = self.start(*arguments)
        wait_until(lambda: "waiting" in self.phases or future.done())
        return future


def fail():
    raise CorruptError("shard 7 is damaged")


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def patient_ranks(monkeypatch):
    monkeypatch.setenv("JOBKIT_LEADER_WAIT", "600")
    monkeypatch.setattr(barrier, "HEARTBEAT", 0.02)
    monkeypatch.setattr(barrier, "POLL", 0.005)


def test_early_ranks_and_the_scheduler_leave_the_copy_to_rank_0(tmp_path):
    others = [Rank(tmp_path, 1), Rank(tmp_path, 2), Rank(tmp_path, 0, scheduler=True)]
    futures = [rank.start_waiting() for rank in others]
    assert Rank(tmp_path, 0).cross().copied_files == 1
    assert [future.result(60) for future in futures] == [Outcome("new", 1, 1, "")] * 3
    assert [rank.calls for rank in others] == [[], [], []]


def test_every_waiter_gets_the_copiers_error(tmp_path):
    futures = [Rank(tmp_path, 1).start_waiting(), Rank(tmp_path, 0, scheduler=True).start_waiting()]
    with pytest.raises(CorruptError):
        Rank(tmp_path, 0).cross(fail)
    for future in futures:
        with pytest.raises(CorruptError, match=r"shard 7 is damaged\n.*rank 0"):
            future.result(60)


@pytest.mark.parametrize("job", ["job", "other job", ""])
@pytest.mark.parametrize("ending", [lambda: None, fail, interrupt])
def test_what_an_earlier_try_left_opens_nothing_and_fails_nobody(tmp_path, monkeypatch, job, ending):
    monkeypatch.setattr(barrier, "RETURN_WAIT", 600)
    Rank(tmp_path, 0, job).start(ending, "old").exception(60)
    waiter = Rank(tmp_path, 1)
    future = waiter.start_waiting()
    Rank(tmp_path, 0).cross()
    assert future.result(60).path == "new"
    assert True not in waiter.calls


def test_another_jobs_copy_that_began_earlier_is_not_trusted(tmp_path):
    go, first = threading.Event(), Rank(tmp_path, 0, "other job")
    first.start(go.wait, "old")
    wait_until(lambda: first.calls)
    future = Rank(tmp_path, 0).start_waiting()
    go.set()
    assert future.result(60).path == "new"


def test_a_waiter_takes_over_from_an_interrupted_copier(tmp_path):
    waiter = Rank(tmp_path, 3)
    future = waiter.start_waiting()
    with pytest.raises(KeyboardInterrupt):
        Rank(tmp_path, 0).cross(interrupt)
    assert future.result(60).copied_files == 1
    assert "takes over" in waiter.notices[0]


def test_a_waiter_copies_again_when_the_result_is_gone(tmp_path):
    waiter = Rank(tmp_path, 1)
    future = waiter.start_waiting(lambda: None, "again", lambda outcome: outcome.path == "again")
    Rank(tmp_path, 0).cross(name="evicted")
    wait_until(lambda: waiter.calls)
    waiter.barrier._leader_wait = 0  # rank 0 does not come back
    assert future.result(60) == Outcome("again", 1, 1, "", copied_files=1)


def test_a_copier_fails_when_its_own_result_is_gone(tmp_path):
    with pytest.raises(StagingError, match="new is gone, just after data was copied"):
        Rank(tmp_path, 0).cross(claim=lambda _: False)


def test_without_rank_0_a_worker_copies_and_the_scheduler_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("JOBKIT_LEADER_WAIT", "0.02")
    scheduler, worker = Rank(tmp_path, 0, scheduler=True), Rank(tmp_path, 1)
    with pytest.raises(StagingError, match="never copies"):
        scheduler.cross()
    assert scheduler.calls == []
    assert worker.cross().copied_files == 1
    assert "rank 0 has not asked" in worker.notices[0]


@pytest.mark.slow
def test_nobody_times_out_while_bytes_move(tmp_path, monkeypatch):
    for limit in ("FROZEN_AFTER", "STUCK_AFTER"):
        monkeypatch.setattr(barrier, limit, 1.0)
    monkeypatch.setenv("JOBKIT_LEADER_WAIT", "0.2")
    copier = Rank(tmp_path, 0)

    def trickle():
        for _ in range(250):
            copier.meter.add(1)
            threading.Event().wait(0.01)

    copier.start(trickle)
    wait_until(lambda: copier.calls)
    waiter = Rank(tmp_path, 0, scheduler=True)
    assert waiter.cross().path == "new"
    assert waiter.meter.snapshot().done_bytes > 0


def test_a_frozen_copier_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(barrier, "FROZEN_AFTER", 0.05)
    with try_lock(str(tmp_path / "lock")), pytest.raises(StagingError, match="no progress"):
        Rank(tmp_path, 1).cross()

import dataclasses
import functools
import signal
import subprocess

import pytest

import jobkit
from jobkit.backends.base import BackendStatus, SchedulerState
from jobkit.backends.local.backend import LocalBackend
from jobkit.client.config.session import Session
from jobkit.client.runs.holds import GroupLocks
from jobkit.client.schedule import dispatcher
from jobkit.client.submit.submission import new_submission
from jobkit.errors import StorageError, UsageError
from tests.support.cli import JOBKIT, jobkit_json
from tests.support.cli import jobkit as command
from tests.support.runs import record_attempt, record_run
from tests.support.waiting import wait_until


def from_another_machine(handle, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JOBKIT_HOME", str(tmp_path / "other-home"))
        return jobkit.get_run(handle.url).status()


@pytest.mark.slow
def test_a_follower_outlives_its_terminal_and_reads_the_first_runs_checkpoint(stage):
    first = jobkit.submit(stage.job, set={"gate": "go", "x": 5})
    (stage.folder / "secrets.py").write_text("raise SystemExit('a module of the user')")
    words = ["submit", stage.job, "--after", first.id, "--input", f"weights=run://{first.id[:-1]}/latest"]
    with subprocess.Popen(
        [JOBKIT[0], "-I", *JOBKIT[1:], *words], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as terminal:
        assert "must stay on" in terminal.stderr.readline()
        terminal.send_signal(signal.SIGHUP)
    waiting = jobkit.list_runs()[0]
    assert (waiting.state, waiting.attempt, waiting.run.submission.handle) == ("queued", 0, {})
    assert f"Waiting for {first.id}" in waiting.message
    stage.touch("go")
    wait_until(lambda: jobkit.list_runs()[0].done)  # a list never picks anything up
    assert [(event["event"], event["run"]) for event in stage.events()] == [
        ("start", first.id),
        ("end", first.id),
        ("start", waiting.id),
        ("end", waiting.id),
    ]
    assert stage.starts()[1]["read"] == {"weights": "trained with 5"}
    (stage.folder / "secrets.py").unlink()
    assert jobkit_json(*words)["id"] == waiting.id


@pytest.mark.slow
@pytest.mark.parametrize("way", ["the same command", "wait"])
def test_a_follower_is_picked_up_after_a_restart(stage, session, kill_dispatchers, way):
    first = record_run(session)
    follower = jobkit.submit(stage.job, after=first.id)
    assert kill_dispatchers() == 1
    wait_until(lambda: f"jobkit wait {follower.id}" in follower.status().message)
    record_attempt(session, first)
    words = ["wait", follower.id] if way == "wait" else ["submit", stage.job, "--after", first.id]
    done = jobkit_json(*words)
    assert (done["id"], done["state"], done["after"]) == (follower.id, "succeeded", [first.id])
    assert len(stage.starts()) == 1
    assert len(jobkit.list_runs()) == 2


@pytest.mark.slow
def test_a_follower_of_a_failed_run_can_be_resumed_after_it(stage):
    stage.touch("break-2")
    first = jobkit.submit(stage.job, set={"gate": "go", "x": 2})
    follower = jobkit.submit(stage.job, after=first)
    stage.touch("go")
    assert f"never started, because run {first.id} failed" in command("wait", follower.id, code=1).stdout
    with pytest.raises(UsageError, match=f"jobkit resume {first.id}"):
        follower.resume()
    (stage.folder / "break-2").unlink()
    first.resume()
    assert follower.status().state == "failed"
    assert follower.resume().wait(300).state == "succeeded"
    assert [start["run"] for start in stage.starts()] == [first.id, first.id, follower.id]


@pytest.mark.parametrize(("end", "words"), [("error", "failed"), ("cancel", "was cancelled")])
def test_any_machine_knows_why_a_chain_never_started(
    stage, session, kill_dispatchers, tmp_path, monkeypatch, end, words
):
    first = record_run(session)
    second = jobkit.submit(stage.job, after=first.id)
    third = jobkit.submit(stage.job, after=second)
    kill_dispatchers()
    assert "must stay on" in from_another_machine(third, tmp_path, monkeypatch).message
    record_attempt(session, first, end=end)
    status = from_another_machine(second, tmp_path, monkeypatch)
    assert (status.state, status.message) == ("failed", f"It never started, because run {first.id} {words}.")
    assert from_another_machine(third, tmp_path, monkeypatch).state == "failed"
    session.save(dataclasses.replace(first, submissions=[*first.submissions, new_submission(2, 2)]))
    assert "Resume this run too" in second.status().message


@pytest.mark.slow
def test_a_cancelled_follower_never_starts(stage, session):
    first = record_run(session)
    follower = jobkit.submit(stage.job, after=first.id)
    assert jobkit_json("cancel", follower.id)["state"] == "cancelled"
    record_attempt(session, first)
    wait_until(lambda: not GroupLocks(follower.id).has_dispatcher(), "the dispatcher to leave")
    assert (follower.status().state, follower.run.submission.handle) == ("cancelled", {})


def waiting_scheduler(monkeypatch):
    """The scheduler is a stand-in here; the Slurm tests cover the real one."""
    cancelled = []
    monkeypatch.setattr(LocalBackend, "can_wait_for", lambda *_: True)
    monkeypatch.setattr(LocalBackend, "submit", lambda self, request, payload: {"job": 2})
    monkeypatch.setattr(LocalBackend, "status", lambda *_: BackendStatus(SchedulerState.QUEUED))
    monkeypatch.setattr(LocalBackend, "cancel", lambda self, run: cancelled.append(run.id))
    return cancelled


@pytest.mark.parametrize("way", ["wait", "cancel"])
def test_a_scheduler_that_can_wait_is_given_the_earlier_handles(
    stage, session, monkeypatch, kill_dispatchers, way
):
    cancelled, notices = waiting_scheduler(monkeypatch), []
    done, first = record_attempt(session, record_run(session)), record_run(session)
    follower = jobkit.submit(stage.job, after=[done.id, first.id], on_notice=notices.append)
    assert follower.run.submission.waits_for == [first.submission.handle]
    assert "may be switched off" in notices[0]
    assert kill_dispatchers() == 0
    assert follower.status().message == f"Waiting for {first.id}."
    record_attempt(session, first, end="error")
    assert (follower.status().state, jobkit.list_runs()[0].state, cancelled) == ("failed", "failed", [])
    assert (getattr(follower, way)().state, cancelled) == ("failed", [follower.id])


def test_waiting_for_a_sweep_takes_its_stranded_followers_out_of_the_queue(stage, session, monkeypatch):
    cancelled = waiting_scheduler(monkeypatch)
    first = record_run(session)
    sweep = jobkit.sweep(stage.job, grid="x=1,2", max_parallel=2, after=first.id)
    record_attempt(session, first, end="error")
    assert (sweep.status().state, cancelled) == ("failed", [])
    assert (sweep.wait(60).state, sorted(cancelled)) == ("failed", [run.id for run in sweep.runs])


def test_mistakes_are_refused_before_anything_is_recorded(stage, session, invoke):
    first = record_run(session)
    apart = record_run(Session(str(stage.folder / "other-bucket")))
    for words, expected in [
        (["--after", "nothing"], "--after: There is no run 'nothing'"),
        (["--after", ""], "--after: There is no run ''"),
        (["--after", apart.id], "Submit with that --bucket"),
        (["--input", f"w=run://{first.id}/latest"], f"add --after {first.id}"),
        (["--after", first.id, "--input", f"w=run://{first.id}/best"], "checkpoints.best"),
    ]:
        assert expected in invoke("submit", stage.job, *words, code=2).stderr
    assert first.id in invoke("submit", stage.job, "--after", first.id, "--dry-run").stdout
    assert list(session.run_ids()) == [first.id]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["the same command", "resume"])
def test_another_machine_can_take_a_follower_over(stage, session, tmp_path, monkeypatch, way):
    first = record_run(session)
    follower = jobkit.submit(stage.job, after=first.id)
    with monkeypatch.context() as patch:
        patch.setenv("JOBKIT_HOME", str(tmp_path / "other-home"))
        if way == "resume":
            jobkit.get_run(follower.url).resume()
        else:
            assert jobkit.submit(stage.job, after=first.id, bucket=session.bucket).id == follower.id
    try:
        wait_until(lambda: not GroupLocks(follower.id).has_dispatcher(), "the first machine to let go")
        assert follower.status().state == "queued"
    finally:
        record_attempt(session, first)
    assert (follower.wait(300).state, len(stage.starts())) == ("succeeded", 1)


def test_the_dispatcher_outlasts_an_outage_but_not_for_ever(session, monkeypatch):
    steps = []

    def step(self):
        steps.append(self)
        if len(steps) != 3:
            raise StorageError("no network")
        return 0

    monkeypatch.setattr(dispatcher.Dispatcher, "step", step)
    monkeypatch.setattr(dispatcher, "_PAUSE_AFTER_ERROR", 0)
    monkeypatch.setattr(dispatcher.logging, "basicConfig", lambda **_: None)
    run = record_run(session)
    dispatcher.main(run.id, session.bucket, "")
    assert len(steps) == 3
    monkeypatch.setattr(dispatcher, "_GIVE_UP_SECONDS", 0.01)
    with pytest.raises(SystemExit, match="stops after a day"):
        dispatcher.main(run.id, session.bucket, "")


@pytest.mark.parametrize("submit", [jobkit.submit, functools.partial(jobkit.sweep, grid="x=1,2")])
def test_a_command_repeated_after_an_edit_names_its_forerunner(stage, session, submit):
    first, notices = record_run(session), []
    before = submit(stage.job, after=first.id)
    (stage.job / "new.py").touch()
    assert submit(stage.job, after=first.id, on_notice=notices.append).id != before.id
    assert f"jobkit cancel {before.id}" in notices[0]

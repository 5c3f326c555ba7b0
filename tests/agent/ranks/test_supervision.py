"""Real processes and real signals: who is blamed, what restarts, and what is left."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from jobkit.client.runs import state
from tests.support.cli import jobkit as cli
from tests.support.cli import jobkit_json
from tests.support.jobs import kill_processes_of, log_of, names_of, notices_of, processes_of, pulled
from tests.support.programs import unavailable
from tests.support.waiting import wait_until

SAVE_ON_STOP = """
    from jobkit import job
    if RESUME:
        print("resumed from", Path(RESUME).read_text())
        sys.exit()
    job.stop_requested()
    flag(f"up-{RANK}")
    while not job.stop_requested():
        time.sleep(0.02)
    if RANK == 0:
        (OUT / "last.ckpt").write_text("the stop")
        job.commit(OUT / "last.ckpt")
"""


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def boot_again(run, node=0, prefix=()):
    """Start the boot file as its scheduler did."""
    request = json.loads(Path(run.run.submission.handle["folder"], "request.json").read_text())
    env = {**os.environ, **request["env"], **request["nodes"][node]}
    return subprocess.Popen([*prefix, *request["command"]], env=env)


def test_the_first_failure_is_named_and_every_peer_is_stopped(jobs):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        flag(f"up-{RANK}")
        if RANK == 3:
            for rank in range(3):
                await_flag(f"up-{rank}")
            print("no such layer", file=sys.stderr)
            sys.exit(3)
        time.sleep(600)
    """
    status = jobs.submit(script, nodes=2, devices=2).wait()
    assert (status.state, status.exit_code, status.attempt) == ("failed", 3, 1)
    assert (status.cause.rank, status.cause.node, status.cause.last_lines) == (3, 1, ["no such layer"])
    assert all(gone(jobs.await_flag(f"up-{rank}")[0]) for rank in range(4))


@pytest.mark.parametrize(
    ("ending", "after", "attempts", "code"),
    [
        ("sys.exit(4)", ["interruption", "hang"], 1, 4),
        ("sys.exit(75)", ["interruption", "hang"], 1, 75),
        ("os.kill(os.getpid(), signal.SIGSEGV)", ["interruption", "hang"], 1, 139),
        ("sys.exit(4)", ["error"], 3, 4),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["interruption"], 2, 137),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["interruption", "memory"], 3, 137),
        ("os.kill(os.getpid(), signal.SIGHUP)", ["interruption"], 3, 129),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["hang"], 1, 137),
    ],
)
def test_restart_tells_interruptions_from_errors(jobs, ending, after, attempts, code):
    status = jobs.submit(ending, restart={"times": 2, "after": after}).wait()
    assert (status.state, status.attempt, status.exit_code) == ("failed", attempts, code)


@pytest.mark.parametrize("victim", ["agent 0", "agent 1", "rank 0"])
def test_sigterm_lets_the_script_save_and_its_exit_0_is_no_success(jobs, victim):
    run = jobs.submit(SAVE_ON_STOP, nodes=2)
    pids = [jobs.await_flag(f"up-{rank}") for rank in range(2)]
    os.kill(pids[int(victim[-1])][victim.startswith("agent")], signal.SIGTERM)
    status = run.wait()
    assert (status.state, status.attempt) == ("succeeded", 2)
    assert log_of(run) == "resumed from the stop\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_agent_is_replaced_and_its_orphans_are_ended(jobs, node, private_home):
    script = """
        if ATTEMPT == 1:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            (FLAGS / f"child-{RANK}").write_text(str(child.pid))
            flag(f"up-{RANK}")
            time.sleep(600)
        flag(f"again-{RANK}")
        await_flag("go")
    """
    run = jobs.submit(script, nodes=2)
    pids = [jobs.await_flag(f"up-{rank}") for rank in range(2)]
    os.kill(pids[node][1], signal.SIGKILL)
    jobs.await_flag("again-0"), jobs.await_flag("again-1")
    assert all(
        gone(int((jobs.flags / f"child-{rank}").read_text())) and gone(pids[rank][0]) for rank in range(2)
    )
    jobs.flag("go")
    assert (run.wait().state, run.status().attempt) == ("succeeded", 2)
    assert jobkit_json("why", run.id)["first_failure"]["message"] == f"Node {node} was lost."


@pytest.mark.parametrize("node", [0, 1])
def test_lost_nodes_draw_on_the_restart_budget(jobs, node):
    script = f"NODE == {node} and kill_agent(); time.sleep(600)"
    status = jobs.submit(script, nodes=2, restart={"times": 1}).wait()
    assert (status.state, status.attempt, status.message) == ("failed", 2, f"Node {node} was lost.")


@pytest.mark.slow
def test_a_script_that_ignores_sigterm_is_killed_with_its_children(jobs, private_home):
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "600"], start_new_session=True)  # inherits the ignoring, and the pipe
        flag("up")
        time.sleep(600)
    """
    run = jobs.submit(script, timeouts={"save": "1s"})
    jobs.await_flag("up")
    status = run.cancel()
    assert (status.state, status.exit_code) == ("cancelled", None)
    wait_until(lambda: not processes_of(private_home), "every process to end")


@pytest.mark.slow
@pytest.mark.parametrize(("code", "outcome"), [(0, "succeeded"), (5, "failed")])
def test_a_launcher_that_returns_before_its_worker(jobs, tmp_path, code, outcome):
    worker = f"import os, sys, time; time.sleep(1); open(sys.argv[1], 'w').write('late'); sys.exit({code})"
    run = jobs.submit(
        f"subprocess.Popen([sys.executable, '-c', {worker!r}, OUT / 'late'])", timeouts={"save": "60s"}
    )
    assert (run.wait().state, run.status().exit_code) == (outcome, code)
    assert pulled(run, tmp_path / "out") == {"late": b"late"}


@pytest.mark.slow
def test_a_leftover_helper_is_ended_and_the_run_succeeds(jobs):
    run = jobs.submit("print(subprocess.Popen(['sleep', '600']).pid)", timeouts={"save": "1s"})
    assert run.wait().state == "succeeded"
    assert gone(int(log_of(run)))
    assert "ended the helpers" in notices_of(run)


@pytest.mark.slow
def test_a_hang_restarts_while_one_talking_node_is_no_hang(jobs):
    script = """
        if ATTEMPT == 1:
            time.sleep(600)
        for _ in range(60):
            time.sleep(0.1)
            NODE == 1 and print("alive")
    """
    run = jobs.submit(script, nodes=2, timeouts={"hang": "4s"})
    assert (run.wait().state, run.status().attempt) == ("succeeded", 2)
    assert [attempt["outcome"] for attempt in jobkit_json("why", run.id)["attempts"]] == ["hang", "succeeded"]


@pytest.mark.slow
def test_max_time_ends_the_run_for_good_and_resume_continues_it(jobs):
    run = jobs.submit(SAVE_ON_STOP, resources={"max_time": "4s"})
    status = run.wait()
    assert (status.state, status.attempt, status.checkpoint.name) == ("failed", 1, "last.ckpt")
    assert "max_time" in status.message
    resumed = jobkit_json("resume", run.id)
    assert (resumed["id"], resumed["state"], resumed["attempt"]) == (run.id, "succeeded", 2)
    assert "can be resumed" in cli("resume", run.id, code=2).stderr


@pytest.mark.slow
def test_cancel_keeps_the_last_save_and_resume_starts_from_it(jobs):
    run = jobs.submit(SAVE_ON_STOP, nodes=2)
    jobs.await_flag("up-0")
    result = jobkit_json("cancel", run.id)
    assert (result["state"], result["checkpoint"]["name"]) == ("cancelled", "last.ckpt")
    assert run.resume().wait().state == "succeeded"
    assert log_of(run) == "resumed from the stop\n" * 2


def test_a_run_whose_nodes_all_died_does_not_stay_running(jobs, private_home, monkeypatch):
    run = jobs.submit("ATTEMPT > 1 or (flag('up'), time.sleep(600))")
    _, agent = jobs.await_flag("up")
    wait_until(lambda: run.status().state == "running")
    (keeper,) = [own for own in processes_of(private_home) if own.pid == psutil.Process(agent).ppid()]
    keeper.suspend()
    os.kill(agent, signal.SIGKILL)
    kill_processes_of(private_home)
    assert (run.status().state, run.status().exit_code) == ("failed", 1)

    with monkeypatch.context() as elsewhere:  # a machine with only the bucket goes by the heartbeat
        elsewhere.setattr("socket.gethostname", lambda: "another-machine")
        assert run.status().state == "running"
        elsewhere.setattr(state, "LOST_AFTER_SECONDS", 0)
        assert run.status().state == "failed"
    assert run.resume().wait().state == "succeeded"


def test_the_boot_file_changes_nothing_once_the_run_has_ended(jobs):
    run = jobs.submit("print('once'); sys.exit(3)")
    run.wait()
    assert boot_again(run).wait(100) == 3
    assert (run.status().attempt, log_of(run)) == (1, "once\n")


@pytest.mark.slow
def test_the_boot_file_takes_over_from_one_that_still_runs(jobs):
    run = jobs.submit(SAVE_ON_STOP, native={"local": {"restarts_per_node": 0}})
    rank, agent = jobs.await_flag("up-0")
    assert boot_again(run).wait(100) == 0
    assert gone(rank) and gone(agent)
    assert (run.status().state, log_of(run)) == ("succeeded", "resumed from the stop\n")


@pytest.mark.slow
def test_as_pid_1_the_agent_reaps_orphans_and_passes_sigterm_on(jobs):
    namespace = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"]).returncode:
        unavailable("this machine allows no PID namespace")
    script = """
        ATTEMPT > 1 or kill_agent() or time.sleep(600)
        orphan = subprocess.check_output("sleep 0.1 >/dev/null & echo $!", shell=True, text=True).strip()
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.02)
        signal.signal(signal.SIGTERM, lambda *_: (print("stopped under", os.getppid()), sys.exit()))
        flag("up")
        time.sleep(600)
    """
    run = jobs.submit(script, native={"local": {"restarts_per_node": 0}})
    run.wait()
    container = boot_again(run, prefix=namespace)
    jobs.await_flag("up")
    psutil.Process(container.pid).children()[0].terminate()
    assert container.wait(100) == 75
    assert log_of(run) == "stopped under 1\n"


@pytest.mark.slow
def test_an_agent_of_an_earlier_attempt_cannot_spoil_the_new_one(jobs, tmp_path, monkeypatch):
    script = """
        from jobkit import job
        flag(f"up-{ATTEMPT}")
        ATTEMPT > 1 or await_flag("go")
        (OUT / "result.txt").write_text(f"attempt {ATTEMPT}")
        (OUT / f"by-{ATTEMPT}.ckpt").write_text("weights")
        job.commit(OUT / f"by-{ATTEMPT}.ckpt")
        flag(f"done-{ATTEMPT}")
    """
    run = jobs.submit(script, checkpoints={"keep": 1})
    _, old_agent = jobs.await_flag("up-1")
    os.kill(old_agent, signal.SIGSTOP)
    request = json.loads(Path(run.run.submission.handle["folder"], "request.json").read_text())
    other_node = {**os.environ, **request["env"], "JOBKIT_CACHE": str(tmp_path / "other-node")}
    assert subprocess.run(request["command"], env=other_node, timeout=100).returncode == 0
    jobs.flag("go")
    jobs.await_flag("done-1")
    os.kill(old_agent, signal.SIGCONT)
    wait_until(lambda: gone(old_agent), "the old agent to leave")
    assert (run.status().state, run.status().attempt, names_of(run)) == ("succeeded", 2, ["by-2.ckpt"])
    assert pulled(run, tmp_path / "out")["result.txt"] == b"attempt 2"


@pytest.mark.slow
def test_a_node_that_never_comes_fails_the_run(jobs):
    native = {"local": {"nodes": [{"JOBKIT_NODE": "0"}]}}
    status = jobs.submit("", nodes=3, native=native, timeouts={"join": "1s"}).wait()
    assert status.state == "failed"
    assert "Node 1, 2 did not join" in status.message


@pytest.mark.slow
def test_why_tells_the_whole_story(jobs):
    script = """
        from jobkit import job
        if ATTEMPT == 1:
            (OUT / "a.ckpt").write_text("a")
            job.commit(OUT / "a.ckpt")
            print("about to be killed")
            os.kill(os.getpid(), signal.SIGKILL)
        Path(RESUME).read_text()
        time.sleep(0.5)
        raise ValueError("bad shape")
    """
    run = jobs.submit(script)
    run.wait()
    story = jobkit_json("why", run.id)
    assert story["first_failure"]["last_lines"] == ["about to be killed"]
    assert [(a["outcome"], a["resumed_from"]) for a in story["attempts"]] == [
        ("interruption", None),
        ("error", "a.ckpt"),
    ]
    assert list(story["seconds"]) == ["queued", "staging", "running", "flushing"]
    assert story["seconds"]["running"] >= 0.5 and min(story["seconds"].values()) > 0
    assert story["time"]["total"] == pytest.approx(story["ended"] - story["created"])
    text = cli("why", run.id).stdout
    assert "killed by SIGKILL" in text and "ValueError: bad shape" in text and "a.ckpt" in text

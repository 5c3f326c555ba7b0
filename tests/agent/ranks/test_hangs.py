"""Hangs: when silence is one, and who is to blame."""

import os
import textwrap

import pytest

from benchmarks.hangs import __main__ as benchmark
from jobkit.agent.ranks.watchdog import Rhythm
from tests.support.cli import jobkit as cli
from tests.support.cli import jobkit_json
from tests.support.jobs import notices_of
from tests.support.node import supervise_all
from tests.support.programs import pytorch_program
from tests.support.waiting import wait_until

STUCK = """
    def all_reduce():
        time.sleep(600)
    def read_batch():
        time.sleep(600)
    flag(f"up-{RANK}")
    read_batch() if RANK == 2 else all_reduce()
"""
GIVES_UP = """
    import datetime, os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    def read_batch():
        time.sleep(600 if dist.get_rank() == 1 else 0)
    read_batch()
    dist.all_reduce(torch.ones(1), group=group)
"""


def job_for(folder, script, shell="python train.py", **settings):
    folder.mkdir()
    (folder / "train.py").write_text("import os, sys, time\n" + textwrap.dedent(script))
    (folder / "run.sh").write_text(shell)
    return {"folder": folder, "command": ["bash", "run.sh"], "job": {"timeouts": {"hang": 4}}, **settings}


def test_the_limit_is_longer_at_the_start_and_follows_the_longest_pause():
    rhythm = Rhythm(None, 0)
    assert rhythm.limit == 3600
    rhythm.note_progress(3000, stepping=True)
    assert rhythm.limit == 15000  # every step may be as slow as the first
    for step in range(1, 31):
        rhythm.note_progress(3000 + 10 * step, stepping=True)
    assert rhythm.limit == 1800
    rhythm.note_progress(4300, stepping=True)
    rhythm.note_progress(4310, stepping=True)
    assert rhythm.limit == 5000
    fixed = Rhythm(60, 0)
    fixed.note_progress(50, stepping=False)
    assert fixed.limit == 60


@pytest.mark.slow
def test_silent_work_is_no_hang_and_chatter_is_no_progress(tmp_path):
    steps = "for _ in range(80)"
    healthy = [
        "for _ in range(10):" + "\n    time.sleep(0.07)\n    time.sleep(0.11)" * 4,
        f"[time.sleep(0.1) or b'x' * (200 << 10) {steps}]",
        f"open('/dev/null', 'wb', 0).writelines(time.sleep(0.1) or bytes(32 << 10) {steps})",
    ]
    chatter = "while true; do echo fine; sleep 0.5; done &\npython train.py"
    jobs = [job_for(tmp_path / str(n), script) for n, script in enumerate(healthy)]
    jobs.append(job_for(tmp_path / "talks", f"[time.sleep(0.1) or print('.') {steps}]", chatter))
    jobs.append(job_for(tmp_path / "stuck", "time.sleep(600)", chatter))
    parent = "import subprocess; subprocess.run([sys.executable, '-c', 'import time; time.sleep(600)'])"
    *fine, stuck, waiting = supervise_all([*jobs, job_for(tmp_path / "parent", parent)])
    assert "is in `<module>` (<string>:1)" in waiting["cause"]["message"]
    assert [outcome["cause"] for outcome in fine] == [None] * 4
    assert stuck["cause"]["message"].startswith("Rank 0 on node 0 is in `<module>` (train.py:2).")


@pytest.mark.extended
def test_a_rank_that_only_computes_gets_longer_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setenv("JOBKIT_HANG_SCALE", str(4 / 3600))
    scripts = ["end = time.time() + 8\nwhile time.time() < end: pass", "while True: pass"]
    done, spins = supervise_all([job_for(tmp_path / str(n), text, job={}) for n, text in enumerate(scripts)])
    assert done["cause"] is None and spins["cause"]["kind"] == "hang"


@pytest.mark.slow
def test_the_rank_that_never_came_is_blamed_for_a_timeout(tmp_path):
    script = """
        if os.environ["RANK"] == "1":
            open("up", "w").close()
            time.sleep(600)
        while not os.path.exists("up"):
            time.sleep(0.05)
        raise RuntimeError("Timed out waiting 1800000ms for recv operation to complete")
    """
    (outcome,) = supervise_all([job_for(tmp_path / "job", script, ranks=3, job={})])
    assert (outcome["cause"]["kind"], outcome["cause"]["rank"]) == ("hang", 1)
    assert outcome["cause"]["message"].startswith("Rank 1 on node 0 is in `<module>` (train.py:")


@pytest.mark.slow
def test_why_leads_with_the_odd_one_out_and_plog_files_are_kept(jobs, tmp_path):
    plog = """
    Path(os.environ["ASCEND_PROCESS_LOG_PATH"], f"debug/plog/plog-{RANK}_1.log").write_text("[ERROR] HCCL")
    """
    (tmp_path / "ascend/debug/plog").mkdir(parents=True)
    (tmp_path / "ascend/debug/plog/plog-old_1.log").touch()
    os.utime(tmp_path / "ascend/debug/plog/plog-old_1.log", (0, 0))
    settings = {"timeouts": {"hang": "4s"}, "restart": {"times": 0}}
    env = {"ASCEND_PROCESS_LOG_PATH": str(tmp_path / "ascend")}
    run = jobs.submit(plog + STUCK, nodes=2, devices=2, env=env, **settings)
    cause = run.wait().cause
    assert (cause.kind, cause.node, cause.rank) == ("hang", 1, 2)
    assert cause.message.startswith("Rank 2 on node 1 is in `read_batch` (train.py:")
    assert "; the other 3 wait in `all_reduce`." in cause.message
    assert "ranks 0, 1, 3, innermost call first:" in cli("why", run.id).stdout
    assert "kept 4 plog files" in notices_of(run)
    kept = f"{run.url}/attempts/1/plog/node-1/debug/plog/plog-2_1.log"
    assert run.session.storage.read_bytes(kept) == b"[ERROR] HCCL"
    assert "no running ranks" in cli("stacks", run.id, code=2).stderr


@pytest.mark.slow
def test_stacks_shows_a_live_run_and_leaves_it_running(jobs):
    run = jobs.submit(STUCK, nodes=2, devices=2)
    for rank in range(4):
        jobs.await_flag(f"up-{rank}")
    wait_until(lambda: run.status().state == "running")
    answer = jobkit_json("stacks", run.id)
    assert [(stack["rank"], stack["frames"][0]["function"]) for stack in answer["stacks"]] == [
        (0, "all_reduce"),
        (1, "all_reduce"),
        (2, "read_batch"),
        (3, "all_reduce"),
    ]
    assert cli("stacks", run.id).stdout.startswith("Rank 2 on node 1 is in `read_batch`")
    assert run.cancel().state == "cancelled"


@pytest.mark.extended
def test_a_real_collective_times_out_under_torchrun(jobs):
    command = [str(pytorch_program("torchrun")), "train.py"]
    run = jobs.submit(
        GIVES_UP, run=command, devices=2, restart={"times": 0}, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    cause = run.wait().cause
    assert (cause.kind, cause.rank) == ("hang", 1) and "`read_batch` (train.py:" in cause.message


@pytest.mark.extended
def test_a_few_runs_of_the_benchmark(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("JOBKIT_HANG_SCALE", str(benchmark.LIMIT / 1800))
    for case in (benchmark.plan(1, hung, benchmark.random.Random(1)) for hung in (True, False)):
        assert benchmark.check(case, benchmark.carry_out(case, tmp_path)) == ""

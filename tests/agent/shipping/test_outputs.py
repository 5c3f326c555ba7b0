"""Plain outputs: what is shipped, what comes back, and what a failed upload leaves."""

import os
from pathlib import Path

import pytest

from tests.support.fault_proxy import error_reply
from tests.support.jobs import log_of, names_of, notices_of, pulled
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SAVE_TWICE = """
    for step in [1, 2]:
        print("step", step)
        Path(f"{FOLDER}/net-{step}.ckpt").write_text(str([step]))
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_deleted_file_stays_deleted(jobs, tmp_path):
    run = jobs.submit("""
        if ATTEMPT > 1:
            sys.exit(print(os.listdir(OUT)))
        (OUT / "shard.csv").write_text("bad")
        await_flag("go")
        (OUT / "shard.csv").rename(OUT / "all.csv")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    wait_until(lambda: pulled(run, tmp_path / "early"))
    jobs.flag("go")
    assert (run.wait().state, log_of(run)) == ("succeeded", "['all.csv']\n")
    assert pulled(run, tmp_path / "late") == {"all.csv": b"bad"}


def test_what_is_written_beside_the_code_is_shipped_and_restored(jobs, tmp_path):
    (jobs.code / ".gitignore").write_text(".checkpoints/\n")
    script = """
    if RESUME:
        sys.exit(print(os.path.relpath(RESUME), Path(RESUME).read_text(), Path("rank_0/notes.txt").read_text()))
    FOLDER = ".checkpoints"
    for name in [f"{FOLDER}/x", "rank_0/notes.txt", "rank_0/om/fail.ir", "kernel_meta/x.json", "scratch/big"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        name.endswith("/x") or Path(name).write_text("noted")
    """
    run = jobs.submit(script.rstrip(" ") + SAVE_TWICE, ignore_outputs=["scratch/"])
    assert run.wait().resumed_from == ".checkpoints/net-2.ckpt"
    assert log_of(run, attempt=2) == ".checkpoints/net-2.ckpt [2] noted\n"
    shipped = [".checkpoints/net-1.ckpt", ".checkpoints/net-2.ckpt", "rank_0/notes.txt"]
    assert sorted(pulled(run, tmp_path / "out")) == shipped
    assert "kernel_meta, rank_0/om, scratch." in notices_of(run)


def test_what_is_saved_through_a_link_is_shipped_and_what_lay_behind_it_is_not(jobs, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (scratch / "someone-elses.txt").write_text("private")
    os.utime(scratch / "someone-elses.txt", (0, 0))
    script = f"""
    FOLDER = OUT / "saves"
    if RESUME:
        sys.exit(print(os.readlink(FOLDER), Path(RESUME).read_text()))
    FOLDER.symlink_to({str(scratch)!r})
    """
    run = jobs.submit(script.rstrip(" ") + SAVE_TWICE)
    run.wait()
    assert log_of(run, attempt=2) == f"{scratch} [2]\n"
    assert pulled(run, tmp_path / "out") == {"saves/net-1.ckpt": b"[1]", "saves/net-2.ckpt": b"[2]"}


def test_a_refusal_at_the_end_gets_as_much_patience_as_an_outage(submit_through_proxy, proxy):
    refusals = []

    def refuse_six_times(request):
        if request.key.endswith("m.ckpt") and len(refusals) < 6:
            refusals.append(request)
            return error_reply(403, "AccessDenied")
        return None

    proxy.rule = refuse_six_times
    status = submit_through_proxy("(OUT / 'm.ckpt').write_text('precious')").wait()
    assert (status.state, status.checkpoint.name, len(refusals)) == ("succeeded", "m.ckpt", 6)


@pytest.mark.parametrize(("answer", "nodes"), [(error_reply(403, "AccessDenied"), 2), ("error", 1)])
def test_resume_sends_what_a_failed_flush_left_instead_of_training_again(
    submit_through_proxy, proxy, tmp_path, answer, nodes
):
    blocked = (f"rank{nodes - 1}.ckpt", "table.csv", ".txt")
    proxy.rule = lambda request: request.method == "PUT" and request.key.endswith(blocked) and answer
    script = """
        print("training")
        (OUT / f"rank{RANK}.ckpt").write_text("precious")
        RANK or (OUT / "table.csv").write_text("rows")
    """
    run = submit_through_proxy(script, nodes=nodes, timeouts={"flush": "2s"})
    status = run.wait()
    assert (status.state, status.cause.kind, status.checkpoint) == ("failed", "flush", None)
    assert (Path(status.message.partition("still in ")[2].partition(" on ")[0]) / "rank0.ckpt").exists()
    proxy.rule = lambda request: None
    assert run.resume().wait().state == "succeeded"
    assert (log_of(run), names_of(run)) == ("training\n" * nodes, ["rank0.ckpt"])
    weights = {f"rank{rank}.ckpt": b"precious" for rank in range(nodes)}
    assert pulled(run, tmp_path / "out") == {**weights, "table.csv": b"rows"}


def test_resume_sends_what_was_left_although_the_machines_have_changed_numbers(
    submit_through_proxy, proxy, private_home, tmp_path
):
    refusal = error_reply(403, "AccessDenied")
    proxy.rule = lambda request: (
        request.method == "PUT" and request.key.endswith((".ckpt", ".csv")) and refusal
    )
    script = """
        print("training")
        (OUT / f"rank{RANK}.ckpt").write_text(f"weights {RANK}")
        (OUT / "table.csv").write_text(f"rows {RANK}")
    """
    run = submit_through_proxy(script, nodes=2, timeouts={"flush": "2s"})
    assert run.wait().cause.kind == "flush"
    disks = [private_home / cache / "jobkit/runs" / run.id for cache in ("cache", "cache/jobkit/node-1")]
    wait_until(lambda: not any(list(disk.glob("*/agent")) for disk in disks), "the agents to leave")
    for node, (disk, other) in enumerate(zip(disks, reversed(disks), strict=True)):
        left = (disk / f"node-{node}").rename(other / f"node-{node}") / "unsent"
        left.write_text(left.read_text().replace(str(disk), str(other)))
    proxy.rule = lambda request: None
    assert run.resume().wait().state == "succeeded"
    assert (log_of(run), names_of(run)) == ("training\n" * 2, ["rank0.ckpt"])
    assert pulled(run, tmp_path / "out") == {
        **{f"rank{rank}.ckpt": f"weights {rank}".encode() for rank in (0, 1)},
        "table.csv": b"rows 0",
        "@node1/table.csv": b"rows 1",
    }
    assert not any(list(disk.glob("*/output")) for disk in disks)


def test_a_fault_in_the_watching_thread_fails_the_run(jobs):
    run = jobs.submit("""
        with open(Path(os.environ["JOBKIT_CONTROL"], "events.jsonl"), "a") as events:
            events.write('{"kind": "commit", "rank": 0}\\n')
        time.sleep(600)
    """)
    status = run.wait()
    assert status.state == "failed"
    assert "could not watch its output folder" in status.message

"""What counts as a checkpoint, what is kept, and what a new attempt gets."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from tests.support.cli import jobkit, jobkit_json
from tests.support.jobs import log_of, names_of, notices_of, pulled
from tests.support.waiting import wait_until

SHARDS = """
    from jobkit import job
    def save(step):
        folder = OUT / f"step-{step}"
        folder.mkdir(exist_ok=True)
        (folder / f"rank-{RANK}.ckpt").write_text(f"{step} {RANK}")
        job.commit(folder / f"rank-{RANK}.ckpt", step=step, shards=job.world_size(), wait=100)
"""


def stored_file(run, name):
    manifest = next(manifest for manifest in run.checkpoints() if manifest.name == name)
    return Path(run.run.paths.checkpoints.replace("file://", ""), manifest.files[0].key)


@pytest.mark.slow
def test_a_save_counts_once_its_files_are_closed_and_the_script_is_past_it(jobs, tmp_path):
    run = jobs.submit("""
        print("step 1")
        (OUT / "model.pt").write_text("weights")
        with open(OUT / "optimizer.pt", "wb", buffering=0) as file:
            file.write(b"first half ")
            print("step 2")
            (OUT / "witness.png").write_text("a plain output")
            await_flag("close")
            file.write(b"second half")
        await_flag("step")
        print("step 3")
        await_flag("end")
    """)
    wait_until(lambda: "witness.png" in pulled(run, tmp_path / "early"))
    jobs.flag("close")
    wait_until(lambda: "optimizer.pt.unconfirmed" in pulled(run, tmp_path / "quiet"))
    assert names_of(run) == []
    assert "may be cut short" in jobkit("ckpt", "list", run.id).stderr
    jobs.flag("step")
    assert wait_until(lambda: names_of(run)) == ["model.pt"]
    saved = {"model.pt": b"weights", "optimizer.pt": b"first half second half"}
    assert pulled(run, tmp_path / "out", "latest") == saved


@pytest.mark.slow
@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "raise OSError('no space')"])
def test_a_half_written_file_is_kept_but_never_resumed_from(jobs, tmp_path, death):
    script = f"""
        if ATTEMPT == 1:
            print("step 1")
            (OUT / "m-1.ckpt").write_text("a whole checkpoint")
            print("step 2")
            await_flag("go")
            open(OUT / "m-2.ckpt", "wb", buffering=0).write(b"a who")
            {death}
        print(Path(RESUME).name, os.listdir(OUT))
    """
    run = jobs.submit(script, restart={"after": ["interruption", "error"]})
    wait_until(lambda: names_of(run))
    jobs.flag("go")
    assert run.wait().state == "succeeded"
    assert log_of(run, attempt=2) == "m-1.ckpt ['m-1.ckpt']\n"
    assert pulled(run, tmp_path / "out") == {
        "m-1.ckpt": b"a whole checkpoint",
        "m-2.ckpt.unconfirmed": b"a who",
    }


@pytest.mark.slow
def test_a_first_save_just_before_a_failure_is_resumed_from_only_when_named(jobs):
    run = jobs.submit("""
        if ATTEMPT == 1:
            (OUT / "last.ckpt").write_text("weights")
        sys.exit(3 if not RESUME else print(Path(RESUME).read_text()))
    """)
    status = run.wait()
    assert (status.state, status.checkpoint) == ("failed", None)
    assert "'last.ckpt' is kept as unconfirmed" in notices_of(run)
    assert run.resume().wait().state == "failed"
    resumed = jobkit_json("resume", run.id, "--from", "last.ckpt")
    assert (resumed["state"], resumed["resumed_from"], log_of(run)) == ("succeeded", "last.ckpt", "weights\n")


def test_latest_goes_by_the_order_of_saving_not_by_name(jobs):
    script = """
        for name in ["r-9_5.ckpt", "r-10_5.ckpt"] if ATTEMPT == 1 else ["r_1-1_5.ckpt"]:
            (OUT / "saving.tmp").write_text(f'["{name}"]')
            (OUT / "saving.tmp").rename(OUT / name)
            time.sleep(0.1)
        print(RESUME and Path(RESUME).read_text() and Path(RESUME).name)
        sys.exit(ATTEMPT == 1)
    """
    run = jobs.submit(script, restart={"after": ["error"]}, checkpoints={"keep": 2})
    assert run.wait().state == "succeeded"
    assert log_of(run) == "None\nr-10_5.ckpt\n"
    assert names_of(run) == ["r_1-1_5.ckpt", "r-10_5.ckpt"]


@pytest.mark.slow
@pytest.mark.parametrize("then", ["file.unlink()", "file.write_bytes(b'2' * SIZE)"])
def test_a_file_that_is_deleted_or_rewritten_in_mid_upload(jobs, submit_through_proxy, proxy, tmp_path, then):
    uploading, release = threading.Event(), threading.Event()

    def hold_the_upload(request):
        if request.key.endswith("m.ckpt"):
            uploading.set()
            release.wait(100)

    proxy.rule = hold_the_upload
    size = 40 << 20
    run = submit_through_proxy(f"""
        SIZE, file = {size}, OUT / "m.ckpt"
        file.write_bytes(b"1" * SIZE)
        await_flag("go")
        {then}
        flag("changed")
    """)
    assert uploading.wait(100)
    jobs.flag("go")
    jobs.await_flag("changed")
    release.set()
    assert run.wait().state == "succeeded"
    assert len(run.checkpoints()) == 1
    assert pulled(run, tmp_path / "out") == {"m.ckpt": (b"1" if "unlink" in then else b"2") * size}


@pytest.mark.slow
def test_one_name_rewritten_faster_than_it_uploads_is_still_committed(submit_through_proxy, proxy, tmp_path):
    proxy.rule = lambda request: request.key.endswith("m.pt") and threading.Event().wait(1)
    run = submit_through_proxy("""
        for version in range(10000):
            (OUT / "m.pt").write_bytes(b"%04d" % version * 1000)
            time.sleep(0.6)
    """)
    wait_until(lambda: names_of(run))
    content = pulled(run, tmp_path / "out", "latest")["m.pt"]
    assert content == content[:4] * 1000


@pytest.mark.slow
def test_touching_an_old_checkpoint_does_not_make_it_the_latest(jobs):
    run = jobs.submit("""
        for name in ["m-1.ckpt", "m-2.ckpt"]:
            (OUT / name).write_text(name)
            time.sleep(0.1)
        await_flag("go")
        (OUT / "m-1.ckpt").touch()
    """)
    wait_until(lambda: len(names_of(run)) == 2)
    jobs.flag("go")
    run.wait()
    assert names_of(run) == ["m-2.ckpt", "m-1.ckpt"]


@pytest.mark.slow
def test_retention_counts_whole_saves(jobs):
    script = """
        if ATTEMPT == 1:
            for name in ["G-1.pt", "D-1.pt", "G-2.pt", "D-2.pt", "G-3.pt"]:
                (OUT / name).write_text(name)
                time.sleep(0.1)
            sys.exit(1)
        print(sorted(os.listdir(OUT)), Path(RESUME).name)
    """
    run = jobs.submit(script, restart={"after": ["error"]}, checkpoints={"keep": 1})
    run.wait()
    assert [[file.path for file in save.files] for save in run.checkpoints()] == [["G-2.pt", "D-2.pt"]]
    assert log_of(run) == "['D-2.pt', 'G-2.pt'] G-2.pt\n"


def test_retention_keeps_the_last_and_the_best_across_a_restart(jobs, tmp_path):
    script = """
        from jobkit import job
        RESUME and Path(RESUME).read_text() and os.unlink(RESUME)
        for step in range(3 * ATTEMPT - 3, 3 * ATTEMPT):
            (OUT / f"s{step}.ckpt").write_text(str(step))
            job.log_metrics(val_loss=[5, 1, 4, float("nan"), 3, 2][step])
            job.commit(OUT / f"s{step}.ckpt", step=step, wait=100)
            (OUT / f"s{step}.ckpt").unlink()
        ATTEMPT > 1 or os.kill(os.getpid(), signal.SIGKILL)
    """
    run = jobs.submit(script, checkpoints={"keep": 2, "best": "val_loss"})
    run.wait()
    listed = jobkit_json("ckpt", "list", run.id)
    assert [(c["name"], c["best"]) for c in listed] == [
        ("s5.ckpt", False),
        ("s4.ckpt", False),
        ("s1.ckpt", True),
    ]
    assert len(list(stored_file(run, "s1.ckpt").parent.parent.rglob("*.ckpt"))) == 3
    assert Path(jobkit("pull", f"{run.id}:best", tmp_path / "best").stdout.strip()).read_text() == "1"
    assert "Did you mean 's4.ckpt'" in jobkit("pull", f"{run.id}:s4.ckp", tmp_path / "x", code=2).stderr


def test_the_manifest_comes_last_and_the_old_checkpoint_goes_only_after_it(submit_through_proxy, proxy):
    script = """
        from jobkit import job
        for name in ["1.ckpt", "2.ckpt"]:
            (OUT / name).write_text(name)
            job.commit(OUT / name, wait=100)
    """
    submit_through_proxy(script, checkpoints={"keep": 1, "watch": False}).wait()
    changes = [r for r in proxy.requests if r.method in ("PUT", "DELETE") and "/checkpoints/" in r.key]
    assert [(r.method, r.key[-6:] if r.key.endswith("ckpt") else "manifest") for r in changes] == [
        *[("PUT", "1.ckpt"), ("PUT", "manifest"), ("PUT", "2.ckpt"), ("PUT", "manifest")],
        *[("DELETE", "manifest"), ("DELETE", "1.ckpt")],
    ]


@pytest.mark.slow
def test_a_set_of_shards_counts_only_when_whole(jobs):
    script = """
    if RESUME:
        print(sorted(file.read_text() for file in Path(RESUME).iterdir()), os.listdir(OUT))
        sys.exit()
    save(1)
    RANK == 3 or save(2)
    flag(f"saved-{RANK}")
    if RANK == 3:
        for rank in range(3):
            await_flag(f"saved-{rank}")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
    """
    run = jobs.submit(SHARDS + script, nodes=2, devices=2)
    assert run.wait().state == "succeeded"
    assert names_of(run) == ["step-1"]
    assert log_of(run) == "['1 0', '1 1', '1 2', '1 3'] ['step-1']\n" * 4
    assert len(list(stored_file(run, "step-1").parents[2].rglob("step-2/*"))) == 3  # kept, as unconfirmed


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("RANK or save(1)", "has only 1 of its 2 shards"),
        (
            "(OUT / 'm').write_text(str(RANK)); job.commit(OUT / 'm', step=1, shards=2)",
            "different files as 'm'",
        ),
    ],
)
def test_shards_that_can_never_count_fail_the_run(jobs, script, problem):
    status = jobs.submit(f"{SHARDS}    {script}", nodes=2).wait()
    assert (status.state, status.checkpoint) == ("failed", None)
    assert problem in status.message


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "manifest"])
def test_a_damaged_checkpoint_is_passed_over_on_every_node(jobs, tmp_path, damage):
    script = """
        from jobkit import job
        if RESUME:
            print(Path(RESUME).read_text(), os.listdir(OUT))
        elif RANK == 0:
            for name in ["old", "new"]:
                (OUT / f"{name}.ckpt").write_text(f"{name} weights")
                job.commit(OUT / f"{name}.ckpt", wait=100)
            sys.exit(1)
    """
    run = jobs.submit(script, nodes=2)
    run.wait()
    jobkit("ckpt", "verify", run.id)
    file = stored_file(run, "new.ckpt")
    if damage == "delete":
        file.unlink()
    elif damage == "manifest":
        file.parent.with_suffix(".json").write_text("{")
    else:
        file.write_text("new weightz" if damage == "flip" else "new")
    assert [result["ok"] for result in jobkit_json("ckpt", "verify", run.id, code=1)] == [False, True]
    assert pulled(run, tmp_path / "out", "latest") == {"old.ckpt": b"old weights"}
    jobkit("pull", run.id, tmp_path / "all", code=0 if damage == "manifest" else 1)
    assert os.listdir(tmp_path / "all") == ["old.ckpt"]
    assert run.resume().wait().state == "succeeded"
    assert log_of(run, attempt=2) == "old weights ['old.ckpt']\n" * 2
    assert "Passed over a damaged checkpoint" in notices_of(run)


@pytest.mark.slow
def test_a_damaged_best_pt_gives_way_to_its_version_before(jobs):
    script = """
        if RESUME:
            print((OUT / "last.pt").read_text(), "and", (OUT / "best.pt").read_text())
            sys.exit()
        print("epoch 1")
        for epoch in (1, 2, 3):
            for name in ["best.pt"] * (epoch < 3) + ["last.pt"] if RANK == 0 else ():
                (OUT / name).write_text(f"{name} of {epoch}")
            print("epoch", epoch + 1)
            await_flag(f"stored-{epoch}")
        sys.exit(1)
    """
    run = jobs.submit(script, nodes=2)
    for epoch in (1, 2, 3):
        wait_until(lambda epoch=epoch: len(names_of(run)) == epoch + min(epoch, 2))
        jobs.flag(f"stored-{epoch}")
    run.wait()
    stored_file(run, "best.pt").write_text("best.pt of ?")
    assert run.resume().wait().state == "succeeded", log_of(run)
    assert log_of(run, attempt=2).count("and best.pt of 1") == 2
    assert "Passed over a damaged checkpoint, 'best.pt'" in notices_of(run)


@pytest.mark.slow
def test_a_wiped_node_gets_its_checkpoint_outputs_and_metrics_back(jobs, private_home, tmp_path):
    script = """
        from jobkit import job
        with open(OUT / "history.csv", "a") as history:
            history.write(f"{ATTEMPT},")
        if not RESUME:
            (OUT / "model").mkdir()
            (OUT / "model/weights.bin").write_text("w")
            (OUT / "model/config.json").write_text("c")
            job.log_metrics(top1=0.5)
            job.commit(OUT / "model")
            sys.exit(1)
        print(sorted(os.listdir(RESUME)))
    """
    run = jobs.submit(script)
    run.wait()
    shutil.rmtree(private_home / "cache/jobkit/runs", ignore_errors=True)
    assert run.resume().wait().metrics == {"top1": 0.5}
    assert log_of(run) == "['config.json', 'weights.bin']\n"
    assert pulled(run, tmp_path / "out") == {
        "history.csv": b"1,2,",
        "model/weights.bin": b"w",
        "model/config.json": b"c",
    }


@pytest.mark.slow
def test_an_outage_does_not_stop_training_and_the_newest_goes_first(jobs, submit_through_proxy, proxy):
    run = submit_through_proxy("""
        from jobkit import job
        flag("up")
        await_flag("go")
        for step in range(4):
            (OUT / f"s{step}.ckpt").write_text(str(step))
            job.commit(OUT / f"s{step}.ckpt")
            print("step", step)
        time.sleep(1)
        flag("trained")
    """)
    jobs.await_flag("up")
    proxy.outage = True
    jobs.flag("go")
    jobs.await_flag("trained")
    assert names_of(run) == []
    proxy.outage = False
    assert run.wait().state == "succeeded"
    assert names_of(run) == ["s3.ckpt", "s2.ckpt", "s1.ckpt", "s0.ckpt"]
    assert log_of(run) == "step 0\nstep 1\nstep 2\nstep 3\n"
    stored = [
        r.key[-7:] for r in proxy.requests if r.method == "PUT" and r.key.endswith(".ckpt") and not r.fault
    ]
    assert stored[1:] == sorted(stored[1:], reverse=True)  # the first was under way when the outage began


@pytest.mark.slow
def test_a_new_attempt_drops_unfinished_multipart_uploads(
    jobs, submit_through_proxy, proxy, minio, s3_bucket
):
    proxy.rule = lambda request: "partNumber" in request.query and "error"
    run = submit_through_proxy("""
        if ATTEMPT == 1:
            (OUT / "m.ckpt").write_bytes(bytes(40 << 20))
            flag("up")
            time.sleep(600)
    """)
    _, agent = jobs.await_flag("up")
    key = wait_until(lambda: [r.key for r in list(proxy.requests) if "partNumber" in r.query])[0]
    assert minio.client.list_multipart_uploads(Bucket=s3_bucket, Prefix=key)["Uploads"]
    os.kill(agent, signal.SIGKILL)
    assert run.wait().state == "succeeded"
    assert "Uploads" not in minio.client.list_multipart_uploads(Bucket=s3_bucket, Prefix=key)

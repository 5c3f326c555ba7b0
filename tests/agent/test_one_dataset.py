"""Every node and attempt of a run gets the data that the run began with."""

import stat
from pathlib import Path

import pytest

import jobkit
from jobkit.client.cleanup.removal import plan_removal, remove
from jobkit.client.cleanup.selection import select
from jobkit.client.cleanup.usage import measure
from jobkit.client.config.session import Session
from jobkit.client.submit.folder_bucket import share_folder_bucket
from jobkit.client.submit.inputs import prepare_inputs
from jobkit.errors import UsageError
from jobkit.model.resolved_job import Input, ResolvedJob
from jobkit.staging.cache import datasets
from jobkit.storage.api import Storage
from tests.support.jobs import log_of
from tests.support.staging import POINTER, write_tree
from tests.support.waiting import wait_until

READ_AND_FAIL = """
import os, pathlib, sys
data = pathlib.Path(os.environ["JOBKIT_INPUT_DATA"])
print("attempt", os.environ["JOBKIT_ATTEMPT"], "reads", sorted(file.read_text() for file in data.iterdir()))
(data / "index").write_text("mine")
sys.exit(os.environ["JOBKIT_ATTEMPT"] != "4")
"""


@pytest.mark.slow
def test_a_run_keeps_its_data_until_it_is_told_to_take_todays(jobs, tmp_path):
    data = write_tree(tmp_path / "data", {"labels": b"old"})
    run = jobs.submit(READ_AND_FAIL, inputs={"data": data})
    run.wait()
    write_tree(data, {"labels": b"new", "README": b"added"})
    run.resume().wait()
    assert "attempt 2 reads ['old']" in log_of(run)
    assert datasets.prune(str(datasets.cache_root())).removed
    message = run.resume().wait().message
    assert f"{data}/labels changed" in message and f"jobkit resume {run.id} --refresh-inputs" in message
    assert run.resume(refresh_inputs=True).wait().state == "succeeded"
    assert "attempt 4 reads ['added', 'new']" in log_of(run)


@pytest.mark.slow
def test_a_repeated_sweep_is_a_new_one_once_its_data_has_changed(jobs, tmp_path):
    data = write_tree(tmp_path / "data", {"labels": b"old"})
    job = jobs.write("", inputs={"data": data}, run="python train.py ${{params}}", params={"x": 0})
    first = jobkit.sweep(job, grid={"x": [1]})
    first.wait()
    assert jobkit.sweep(job, grid={"x": [1]}).id == first.id
    write_tree(data, {"labels": b"new"})
    assert jobkit.sweep(job, grid={"x": [1]}).id != first.id


@pytest.mark.parametrize("is_uploaded", [False, True])
def test_placeholders_are_refused_before_the_queue(tmp_path, is_uploaded):
    model = write_tree(tmp_path / "model", {"config.json": b"{}", "net.bin": POINTER.replace(b"\n", b"\r\n")})
    Path(model, "vocab").symlink_to("../blobs/1")

    def prepare(*exclude):
        job = ResolvedJob("job", ["ls"], inputs={"model": Input(model, exclude=list(exclude))})
        bucket = str(tmp_path / "bucket")
        return prepare_inputs(job, bucket, Storage(), nodes_see_local_files=not is_uploaded, dry_run=True)

    with pytest.raises(UsageError, match=r"'model'.*net\.bin is a git-lfs pointer.*git lfs pull"):
        prepare("vocab")
    with pytest.raises(UsageError, match=r"vocab is a link to \.\./blobs/1"):
        prepare("*.bin")
    assert prepare("vocab", "*.bin").inputs["model"].source


def test_a_shared_folder_bucket_stays_open_to_its_other_users(tmp_path):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket").chmod(0o1777)
    share_folder_bucket(str(tmp_path / "bucket"))
    modes = {stat.S_IMODE((tmp_path / "bucket" / name).stat().st_mode) for name in ("code", "index", "runs")}
    assert modes == {0o1777}


READ_AND_CHANGE = """
data = Path(os.environ["JOBKIT_INPUT_DATA"])
print("reads", sorted(file.read_text() for file in data.iterdir()))
Path(os.environ["SOURCE"], f"added-{os.environ['JOBKIT_RUN']}").write_text("added")
sys.exit(sys.argv[1] == "3" and ATTEMPT < 3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("max_parallel", [1, 3])
def test_all_trials_of_a_sweep_read_one_listing(jobs, tmp_path, max_parallel):
    data = write_tree(tmp_path / "data", {"labels": b"old"})
    keys = {"run": "python train.py ${{params.x}}", "params": {"x": 0}, "env": {"SOURCE": str(data)}}
    first = jobs.submit("await_flag('go')")
    job = jobs.write(READ_AND_CHANGE, inputs={"data": data}, **keys)
    sweep = jobkit.sweep(job, grid="x=1,2,3", max_parallel=max_parallel, after=first)
    write_tree(data, {"prepared": b"prepared"})
    jobs.flag("go")
    sweep.wait()
    session = Session()
    session.storage.delete_folder(f"{sweep.runs[2].url}/listings")  # as if it had failed before it listed
    sweep.retry()
    sweep.wait()
    reads = [line for run in sweep.runs for line in log_of(run).splitlines()]
    assert set(reads) == {"reads ['old', 'prepared']"}
    assert sweep.runs[2].resume(refresh_inputs=True).wait().state == "succeeded"
    assert "reads ['added', 'added', 'added', 'old', 'prepared']" in log_of(sweep.runs[2])

    stored = sum(info.size for info in session.storage.list(f"{session.bucket}/runs/{sweep.id}"))
    assert stored and [run.parts.total() for run in measure(session).runs if run.id == sweep.id] == [stored]
    selection = select(session, [sweep.id])
    remove(plan_removal(selection))
    assert session.storage.list_folder(f"{session.bucket}/runs")[0] == [first.id]


@pytest.mark.slow
def test_all_trials_get_one_checkpoint_of_a_run_that_goes_on(jobs):
    saving = """
        from jobkit import job
        for step in (1, 2):
            (OUT / f"step-{step}.pt").write_text(str(step))
            job.commit(OUT / f"step-{step}.pt", wait=600)
            flag(f"saved-{step}")
            await_flag("read")
    """
    reading = """
        print(Path(os.environ["JOBKIT_INPUT_W"]).read_text())
        flag("read")
        await_flag("go")
    """
    source = jobs.submit(saving)
    wait_until(source.checkpoints, "the first checkpoint")
    job = jobs.write(reading, run="python train.py ${{params}}", params={"x": 0})
    sweep = jobkit.sweep(job, grid="x=1,2", inputs={"w": f"run://{source.id}/latest"})
    source.wait()
    jobs.flag("go")
    sweep.wait()
    assert [log_of(run) for run in sweep.runs] == ["1\n", "1\n"]

"""A sweep's workers on each of the three ways to the bucket."""

import pytest

import jobkit
from jobkit.model import records
from jobkit.model.run import AttemptResult, AttemptStart
from tests.backends.modelarts.test_contract import ModelArtsHarness
from tests.support.backend_contract import PATIENCE, log_of
from tests.support.modelarts.fixtures import MOXING_IMAGE
from tests.support.sweep_contract import preempt_and_finish, submit_and_kill, write_job
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

TRAINER = """
import os, sys, time
from jobkit import job
x, saved = int(sys.argv[1]), job.resume_path()
print("resumed" if saved else "fresh")
(job.output_dir() / "w.bin").write_text(str(x))
job.commit(job.output_dir() / "w.bin", metrics={"acc": x})
job.log_metrics(acc=x)
if x == 2 and not saved:
    time.sleep(600)
"""


@pytest.fixture
def harness(cloud, s3_bucket):
    return ModelArtsHarness(f"obs://{s3_bucket}/team", cloud)


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({"resources": {"nodes": 2}}, id="channels"),
        pytest.param({"image": MOXING_IMAGE}, id="moxing"),
        pytest.param({"options": {"modelarts": {"storage": "keys"}}}, id="keys"),
    ],
)
def test_a_sweep_outlives_its_client_and_a_preempted_worker(harness, tmp_path, keys):
    sweep = submit_and_kill(write_job(tmp_path / "drill", harness, **keys), harness)
    attempts = preempt_and_finish(sweep, harness)
    # Through channels, trials 1 and 3 are taken up again unless the lost pod had seen them uploaded.
    redone = {1, 3, 5} if "resources" in keys else {5}
    assert 5 in {number for number, attempt in enumerate(attempts, 1) if attempt > 1} <= redone


def test_through_channels_a_cancelled_trial_costs_the_others_nothing(cloud, submit, tmp_path):
    job = submit.file(
        TRAINER, run="python train.py ${{params.x}}", params={"x": 0}, checkpoints={"best": "acc"}
    )
    sweep = jobkit.sweep(job, grid="x=1,2,9,4", max_parallel=1, backend="modelarts")
    wait_until(lambda: sweep.runs[0].status().done and sweep.runs[1].checkpoints(), "a receipt", PATIENCE)
    assert sweep.runs[2].cancel().state == "cancelled"
    ended = [(run.state, run.attempt) for run in sweep.wait(PATIENCE).runs]
    assert ended == [("succeeded", 1), ("succeeded", 2), ("cancelled", 0), ("succeeded", 1)]
    assert "resumed" in log_of(sweep.runs[1])
    assert sweep.runs[0].pull(tmp_path / "first", "best").path.read_text() == "1"

    assert sweep.retry(cancelled=True) == [sweep.runs[2].id]
    reader = submit.file("import os; print(open(os.environ['JOBKIT_INPUT_W']).read())")
    follower = jobkit.submit(
        reader, inputs={"w": f"run://{sweep.id}/best"}, after=sweep.id, backend="modelarts"
    )
    assert (follower.wait(PATIENCE).state, log_of(follower)) == ("succeeded", "9\n")


NOTE_TAKER = """
import os, sys, time
from jobkit import job
(job.output_dir() / "note.txt").write_text("from node " + os.environ["NODE_RANK"])
print("trial %s has written" % sys.argv[1], flush=True)
if sys.argv[1] == "2" and os.environ["JOBKIT_ATTEMPT"] == "1":
    time.sleep(600)
"""


@pytest.mark.parametrize("lost, survivors_rerun", [(1, True), (1, False), (0, False)])
def test_a_trial_whose_files_went_with_one_pod_runs_again(cloud, submit, lost, survivors_rerun):
    cloud.install.uploads_while_running, cloud.install.survivors_rerun = False, survivors_rerun
    job = submit.file(
        NOTE_TAKER, run="python train.py ${{params.x}}", params={"x": 0}, resources={"nodes": 2}
    )
    sweep = jobkit.sweep(job, grid="x=1,2", max_parallel=1, backend="modelarts")
    wait_until(lambda: cloud.jobs and cloud.jobs[0].log().count("trial 2 has") == 2, "trial 2", PATIENCE)
    cloud.jobs[0].pods[0].sync()
    cloud.jobs[0].replace_pod(lost)
    assert sweep.wait(PATIENCE).state == "succeeded"
    storage = sweep.runs[0].session.storage
    for run in sweep.runs:
        stored = [info.key for info in storage.list(f"{run.url}/output")]
        assert (stored, run.status().attempt) == (["@node1/note.txt", "note.txt"], 2)


def test_a_success_that_went_up_without_its_files_does_not_end_a_lone_run(cloud, submit):
    cloud.queue_held = True
    handle = submit("import os; open(os.environ['JOBKIT_OUTPUT'] + '/note.txt', 'w').write('noted')")
    storage, left = handle.session.storage, f"{handle.url}/carried/attempts/1"
    storage.write_bytes(f"{left}/start.json", records.dump(AttemptStart(1, 0.0)))
    storage.write_bytes(f"{left}/result.json", records.dump(AttemptResult(1, 1.0, None, final=True)))
    cloud.queue_held = False
    assert handle.wait(PATIENCE).state == "succeeded"
    assert storage.read_bytes(f"{handle.url}/output/note.txt") == b"noted"

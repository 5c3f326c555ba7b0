"""What each release stored still opens, and what it named is still there. Never rewrite a release's files."""

import hashlib
import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import jobkit
from jobkit.client.config.profiles import load_profile
from jobkit.client.runs.holds import Hold
from jobkit.client.schedule.chains import Claim
from jobkit.client.submit.inputs import UploadedInput
from jobkit.model import records
from jobkit.model.manifest import Manifest, Upload
from jobkit.model.run import (
    AttemptResult,
    AttemptStart,
    AttemptSummary,
    CancelRequest,
    Cause,
    FeedPage,
    NodeStatus,
    OutputLinks,
    Run,
)
from jobkit.model.rungs import Scoreboard
from jobkit.model.stacks import StackReport
from jobkit.model.states import FailureKind
from jobkit.model.sweep import Sweep
from jobkit.staging.cache.datasets import CacheRecord
from tests.releases.surface import public_names
from tests.releases.write import BUCKET, DATASET, HERE, HOST, PLACE, RELEASES, RUNS, TOKEN, USER, toy_trainer
from tests.support.cli import jobkit as command
from tests.support.cli import jobkit_json
from tests.support.jobs import log_of, names_of, pulled
from tests.support.minio import SECRET_KEY
from tests.support.templates import ENTRYPOINTS

pytestmark = pytest.mark.slow
every_release = pytest.mark.parametrize("release", RELEASES)
since_0_2 = pytest.mark.parametrize("release", RELEASES[1:])
this_release = pytest.mark.parametrize("release", [jobkit.__version__])
# Every kind of record in the archives. A new one also needs a run in write.py that stores it.
RECORDS = {
    "bucket/jobs/claims/*.json": Claim,
    "bucket/jobs/inputs/*.json": UploadedInput,
    "bucket/jobs/sweeps/*.json": Sweep,
    "bucket/jobs/runs/*/run.json": Run,
    "bucket/jobs/runs/*/hold-*.json": Hold,
    "bucket/jobs/runs/*/cancel-*.json": CancelRequest,
    "bucket/jobs/runs/*/stacks*.json": StackReport,
    "bucket/jobs/runs/*/scoreboard.json": Scoreboard,
    "bucket/jobs/runs/*/links-*.json": OutputLinks,
    "bucket/jobs/runs/*/blanks/*/*": Upload,
    "bucket/jobs/runs/*/listings/*/*.json": Manifest,
    "bucket/jobs/runs/*/checkpoints/*.json": Manifest,
    "bucket/jobs/runs/*/attempts/*/start.json": AttemptStart,
    "bucket/jobs/runs/*/attempts/*/result.json": AttemptResult,
    "bucket/jobs/runs/*/attempts/*/summary.json": AttemptSummary,
    "bucket/jobs/runs/*/attempts/*/node-*.json": NodeStatus,
    "bucket/jobs/runs/*/attempts/*/feed/*.json": FeedPage,
    "cache/jobkit/data/*/about.json": CacheRecord,
    "home/submitted/*.json": Run,
}


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    subprocess.run(["tar", "-C", tmp_path, "-xzf", HERE / f"{release}.tar.gz"], check=True)
    monkeypatch.setenv("JOBKIT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("JOBKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def bucket(stored, minio, monkeypatch):
    """The release's objects in MinIO, under the names that they had."""
    for name, value in {**minio.env(), "JOBKIT_BUCKET": RUNS}.items():
        monkeypatch.setenv(name, value)
    minio.client.create_bucket(Bucket=BUCKET)
    noted = stored / "metadata.json"  # 0.1.0's archive has none
    metadata = json.loads(noted.read_text()) if noted.exists() else {}
    for key, content in files_of(stored / "bucket").items():
        minio.client.put_object(Bucket=BUCKET, Key=key, Body=content, Metadata=metadata.get(key, {}))
    yield minio.client
    for item in minio.client.list_objects(Bucket=BUCKET)["Contents"]:
        minio.client.delete_object(Bucket=BUCKET, Key=item["Key"])
    minio.client.delete_bucket(Bucket=BUCKET)


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def digests(files):
    return {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}


def sweep_id(stored, name="sample"):
    (record,) = (stored / "bucket/jobs/sweeps").glob(f"{name}-*")
    return record.name.removesuffix(".json")


def leaves(value, path=()):
    """Each plain value of a JSON document, with the keys that lead to it."""
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def watched_save(step, token):
    files = {f"optimizer_rank{rank}.pt": f"optimizer {step} {token}".encode() for rank in (0, 1)}
    weights = b"model %d" % step
    return {**files, "model_rank0.pt": bytes(9 << 20) + weights, "model_rank1.pt": weights}


def assert_finished_run_is_whole(run, folder):
    status = run.status()
    assert (status.state, status.exit_code, status.checkpoint.step) == ("succeeded", 0, 3)
    assert run.curves()["score"].points() == [(step, pytest.approx(step / 10)) for step in (1, 2, 3)]
    assert log_of(run).count("from step 0 with meow") == 2
    assert [manifest.step for manifest in run.checkpoints()] == [3, 2]
    parts = pulled(run, folder / "latest", "latest")
    assert {Path(path).name: data for path, data in parts.items()} == {
        "part-0.ckpt": b"3",
        "part-1.ckpt": b"3",
    }
    assert pulled(run, folder / "output")["notes.txt"] == b"finished"


def test_this_release_is_recorded():
    assert jobkit.__version__ in RELEASES, "run: python -m tests.releases.write"


@every_release
def test_every_record_is_read_with_all_its_values(stored):
    for pattern, kind in RECORDS.items():
        for file in stored.glob(pattern):
            again = records.dump(records.load(kind, file.read_bytes(), str(file)))
            assert set(leaves(json.loads(file.read_bytes()))) <= set(leaves(json.loads(again))), file


@this_release
def test_the_archive_holds_each_kind_of_record_and_no_unknown_one(stored):
    found = {pattern: set(stored.glob(pattern)) for pattern in RECORDS}
    assert [pattern for pattern, files in found.items() if not files] == []
    assert set(stored.glob("bucket/**/*.json")) - set().union(*found.values()) == set()


@since_0_2
def test_the_archive_is_small_and_says_nothing_of_its_writer(stored, release):
    assert (HERE / f"{release}.tar.gz").stat().st_size < 1 << 20
    text = b"\n".join(files_of(stored).values()).decode("latin-1")
    assert set(re.findall(r'(?:"host": "|process (?:group )?\d+ on )([^"]+)', text)) == {HOST}
    assert set(re.findall(r'"user": "([^"]+)', text)) == {USER}
    assert set(re.findall(r'"(/[\w.-]+)/[\w./-]+"', text)) == {PLACE}
    assert not list(stored.glob("**/*.caller-*"))
    assert TOKEN not in text and SECRET_KEY not in text


@every_release
def test_every_public_name_is_still_there(stored, bucket):
    promised = set((stored / "names.txt").read_text().splitlines())
    assert sorted(promised - public_names("finished", sweep_id(stored))) == []


@every_release
def test_runs_and_sweeps_open(stored, bucket, release):
    states = Counter(run.state for run in jobkit.list_runs())
    added = {} if release == "0.1.0" else {"succeeded": 2, "stopped-early": 1, "cancelled": 1, "running": 1}
    assert states == Counter(failed=1, succeeded=3) + Counter(added)
    assert_finished_run_is_whole(jobkit.get_run("finished"), stored)
    command("ckpt", "verify", "finished")
    assert jobkit.get_sweep(sweep_id(stored)).compare(by="score").best.metrics["score"] == 6


@every_release
def test_a_bucket_that_was_copied_to_a_folder_opens(stored):
    assert_finished_run_is_whole(jobkit.get_run("finished", bucket=str(stored / "bucket/jobs")), stored)


@every_release
def test_a_failed_run_resumes_and_a_finished_one_reruns(bucket):
    resumed, again = jobkit.get_run("failed").resume(), jobkit.get_run("finished").rerun(set={"lr": 3})
    assert resumed.wait(120).state == "succeeded"
    assert "from step 2 with meow" in log_of(resumed, attempt=2)  # which it reads in its input
    assert bucket.list_objects(Bucket=BUCKET, Prefix=f"jobs/runs/{resumed.id}/listings/")["Contents"]
    assert again.wait(120).metrics["score"] == 9


@since_0_2
def test_watched_saves_and_outputs_open(stored, bucket):
    run = jobkit.get_run("watched")
    assert names_of(run) == ["checkpoint-2", "checkpoint-1"]
    assert [bool(file.blocks) for file in run.checkpoints()[0].files if file.size > 1 << 20] == [True]
    command("ckpt", "verify", run.id)
    files = pulled(run, stored / "pulled")
    assert files["checkpoint-1/model_rank0.pt"] == watched_save(1, TOKEN)["model_rank0.pt"]
    assert files["checkpoint-3.unconfirmed/model_rank1.pt"] == b"model 3"
    assert files["settings.txt"] == b"token=***" and os.readlink(stored / "pulled/link.txt") == "settings.txt"


@since_0_2
def test_a_cancelled_run_gets_back_all_that_it_had(stored, bucket, monkeypatch):
    monkeypatch.setenv("SAMPLE_TOKEN", TOKEN)
    bucket.put_object(Bucket=BUCKET, Key="loose/later.txt", Body=b"not in the run's listing")
    run = jobkit.get_run("watched").resume()
    assert run.wait(120).state == "succeeded", log_of(run)
    given = {
        "loose": digests(DATASET),
        "uploaded": digests(DATASET),
        "weights": digests({"part-0.ckpt": b"3", "part-1.ckpt": b"3"}),
        "save": digests(watched_save(2, TOKEN)),
        "secret is back": True,
        "beside": "beside the code",
        "package": "hello",
    }
    assert [json.loads(log_of(run, attempt=2, ranks=[rank])) for rank in (0, 1)] == [given] * 2


@since_0_2
def test_a_live_run_is_read_from_its_feed(stored, bucket, monkeypatch):
    (folder,) = stored.glob("bucket/jobs/runs/live-*")
    assert not list(folder.glob("attempts/1/logs/*/*"))
    monkeypatch.delenv("JOBKIT_BUCKET")  # the home folder knows where the run is
    run = jobkit.get_run(folder.name)
    assert (log_of(run), run.curves()["score"].points()) == ("from step 0 with meow\n", [(1, 0)])


@since_0_2
def test_a_sweep_that_stopped_early_opens(stored, bucket):
    sweep = jobkit.get_sweep(sweep_id(stored, "early"))
    assert [run.state for run in sweep.status().runs] == ["succeeded", "succeeded", "stopped-early"]
    assert sweep.compare().best.metrics["score"] == 9


@every_release
def test_a_sweep_can_be_retried(stored, bucket):
    sweep = jobkit.get_sweep(sweep_id(stored))
    for run in sweep.runs:
        failure = AttemptResult(1, 0.0, Cause(FailureKind.ERROR, "It failed."), True)
        run.session.storage.write_bytes(run.run.paths.result(1), records.dump(failure))
    assert len(sweep.retry()) == 2
    assert [(run.state, run.attempt) for run in sweep.wait(120).runs] == [("succeeded", 2)] * 2


@every_release
def test_the_pack_unpacks(stored):
    command("sync-data", stored / "bucket/packed", stored / "unpacked")
    assert files_of(stored / "unpacked") == DATASET


@every_release
@pytest.mark.parametrize("source", ["loose", "packed"])
def test_the_cache_is_reused(stored, bucket, source):
    (folder,) = stored.glob(f"cache/jobkit/data/{source}-*/v1")
    result = jobkit_json("sync-data", f"s3://{BUCKET}/{source}/")
    assert (Path(result["path"]).parent, result["copied_files"]) == (folder, 0)
    assert files_of(Path(result["path"])) == DATASET


@since_0_2
def test_a_cached_archive_is_found(stored, bucket):
    """It is unpacked again, since a copy of the cache has new change times."""
    (folder,) = stored.glob("cache/jobkit/data/archive*/v1")
    path = Path(jobkit_json("sync-data", f"s3://{BUCKET}/archive.zip", "--extract")["path"])
    assert (path.parent, files_of(path)) == (folder, DATASET)


@every_release
def test_the_profile_opens(stored):
    profile = load_profile("lab")
    assert (profile.backend, profile.bucket) == ("modelarts", "obs://lab/jobs")
    assert (profile.storage.region, profile.storage.secret_key) == ("cn-north-4", "dummy" * 8)
    assert profile.options["modelarts"]["flavor"] == "modelarts.vm.cpu.2u"


@every_release
def test_the_training_loop_resumes_its_checkpoint(stored, monkeypatch):
    monkeypatch.syspath_prepend(ENTRYPOINTS)
    monkeypatch.chdir(stored)
    monkeypatch.setenv("JOBKIT_RESUME", str(stored / "template.ckpt"))
    assert toy_trainer().step == 5


@this_release
@pytest.mark.parametrize(
    ("record", "arguments"),
    [
        ("bucket/jobs/runs/finished-*/run.json", ["status", "finished"]),
        ("bucket/jobs/runs/finished-*/attempts/1/result.json", ["status", "finished"]),
        ("bucket/jobs/runs/finished-*/checkpoints/*.json", ["pull", "finished:latest", "pulled"]),
        ("bucket/packed/jobkit-pack.jsonl", ["sync-data", "bucket/packed", "unpacked"]),
        ("home/profiles/lab.yaml", ["list", "--profile", "lab"]),
    ],
)
def test_a_newer_format_is_refused(stored, record, arguments):
    from_the_future(stored, record)
    done = command(*arguments, code=1, cwd=stored, env={**os.environ, "JOBKIT_BUCKET": "bucket/jobs"})
    assert "format 99" in done.stderr and "Upgrade jobkit" in done.stderr


@this_release
@pytest.mark.parametrize("record", ["about.json", "v1.ledger"])
def test_a_newer_cache_is_refused_and_left_as_it_is(stored, bucket, record):
    (file,) = from_the_future(stored, f"cache/jobkit/data/loose-*/{record}")
    before = file.read_bytes()
    assert "Upgrade jobkit" in command("sync-data", f"s3://{BUCKET}/loose/", code=1).stderr
    assert file.read_bytes() == before


def from_the_future(stored, pattern):
    files = list(stored.glob(pattern))
    for file in files:
        file.write_text(re.sub(r'(format"?: )\d+', r"\g<1>99", file.read_text(), count=1))
    return files

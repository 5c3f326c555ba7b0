"""Records what this release stores, names and shows, for later code to be held to: python -m tests.releases.write"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import jobkit
from tests.conftest import pytest_configure
from tests.releases.examples import write_examples
from tests.releases.surface import public_names
from tests.support.cli import jobkit as command
from tests.support.jobs import log_of
from tests.support.leftovers import ending_processes
from tests.support.minio import Minio
from tests.support.programs import ROOT
from tests.support.templates import ENTRYPOINTS, template_options
from tests.support.waiting import wait_until

HERE = Path(__file__).parent
RELEASES = sorted(file.name.removesuffix(".tar.gz") for file in HERE.glob("*.tar.gz"))
BUCKET = "release"
RUNS = f"s3://{BUCKET}/jobs"
DATASET = {"cat/1.txt": b"meow", "狗/2.txt": "汪".encode(), "empty.txt": b""}
TOKEN = "dummy-token-0123456789"
# What the archive has in place of the writer's machine.
HOST, USER, PLACE = "some-host", "some-user", "/some-place"
PATIENCE = 300


def main():
    pytest_configure()  # hides this machine's keys
    with tempfile.TemporaryDirectory() as name, ending_processes(), Minio(Path(name)) as minio:
        scratch, kept = Path(name), Path(name, "kept")
        os.environ.update(minio.env(), JOBKIT_HOME=f"{name}/home", JOBKIT_CACHE=f"{name}/cache")
        os.environ.update(JOBKIT_BUCKET=RUNS, JOBKIT_USER=USER, SAMPLE_TOKEN=TOKEN)
        minio.client.create_bucket(Bucket=BUCKET)
        _store_datasets(scratch / "dataset")
        project = _make_project(scratch / "project")
        finished, sweep = _store_ended_runs(project / "job.yaml")
        _store_cancelled_run(project / "watched.yaml")
        _store_cache(kept / "cache")
        names = public_names(finished, sweep)
        (kept / "names.txt").write_text("".join(f"{line}\n" for line in sorted(names)))
        os.environ["JOBKIT_CACHE"] = f"{name}/cache"
        _start_live_run(project / "job.yaml")
        metadata = _copy_bucket(minio, kept / "bucket")
        _store_home(scratch / "home", kept / "home")
        _store_template_checkpoint(scratch / "output", kept / "template.ckpt")
        for file in _forget_machine(kept, scratch):  # the digests no longer fit these
            metadata.pop(str(file).removeprefix(f"{kept}/bucket/"), None)
        (kept / "metadata.json").write_text(json.dumps(metadata, indent=1))
        # GNU tar keeps the nanoseconds of modification times, which the cache's records hold.
        archive = ["tar", "--format=pax", "--owner=0", "--group=0", "--numeric-owner", "--sort=name"]
        subprocess.run([*archive, "-C", kept, "-czf", HERE / f"{jobkit.__version__}.tar.gz", "."], check=True)
    write_examples(ROOT, jobkit.__version__)


def toy_trainer():
    from tests.support import toy_training

    options = template_options("resnet-lincls", batch_size=8, epochs=2, keep_local=2, mode="pynative")
    return toy_training.trainer(options, noisy=True)


def _store_datasets(folder):
    for path, content in DATASET.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    command("sync-data", folder, f"s3://{BUCKET}/loose/")
    command("pack", folder, f"s3://{BUCKET}/packed/")
    archive = shutil.make_archive(str(folder), "zip", folder)
    command("sync-data", archive, f"s3://{BUCKET}/archive.zip")


def _make_project(folder):
    """All runs have the same code and wheel, so that the archive holds one bundle."""
    shutil.copytree(HERE / "project", folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "wheels").mkdir()
    with zipfile.ZipFile(folder / "wheels/greeting-1.0-py3-none-any.whl", "w") as wheel:
        info = "greeting-1.0.dist-info"
        wheel.writestr("greeting.py", "WORD = 'hello'\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return folder


def _store_ended_runs(job):
    finished = jobkit.submit(job, set={"name": "finished"}, nodes=2).wait(PATIENCE)
    failed = jobkit.submit(job, set={"name": "failed", "fail": True}).wait(PATIENCE)
    sweep = jobkit.sweep(job, grid={"lr": [1, 2]}, max_parallel=1).wait(PATIENCE)
    early = jobkit.sweep(job, set={"name": "early"}, grid={"lr": [2, 3, 0]}, stop_early=True).wait(PATIENCE)
    assert (finished.state, failed.exit_code, sweep.state) == ("succeeded", 3, "succeeded")
    assert early.counts == {"succeeded": 2, "stopped-early": 1}
    return finished.id, sweep.id


def _store_cancelled_run(job):
    run = jobkit.submit(job)
    wait_until(lambda: log_of(run).count("step 3 loss") == 2, "the third save", timeout=PATIENCE)
    command("stacks", run.id)
    assert run.cancel().state == "cancelled"


def _start_live_run(job):
    """The bucket is copied while this runs, when its text is only in the feed."""
    run = jobkit.submit(job, set={"name": "live", "lr": 0})
    wait_until(lambda: log_of(run) and run.curves(), "the first score", timeout=PATIENCE)


def _store_cache(folder):
    os.environ["JOBKIT_CACHE"] = str(folder)
    for source in (["loose/"], ["packed/"], ["archive.zip", "--extract"]):
        command("sync-data", f"s3://{BUCKET}/{source[0]}", *source[1:])
    for hold in folder.glob(
        "**/*.caller-*"
    ):  # each names this process and machine, and ends with the process
        hold.unlink()


def _copy_bucket(minio, folder):
    """Returns each object's metadata, which a file cannot hold."""
    metadata = {}
    for key in (item["Key"] for item in minio.client.list_objects(Bucket=BUCKET)["Contents"]):
        reply = minio.client.get_object(Bucket=BUCKET, Key=key)
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(reply["Body"].read())
        metadata[key] = reply["Metadata"]
    return metadata


def _store_home(used, home):
    for name in ("runs", "submitted"):
        shutil.copytree(used / name, home / name)
    keys = {"HUAWEICLOUD_SDK_AK": "D" * 20, "HUAWEICLOUD_SDK_SK": "dummy" * 8, "JOBKIT_HOME": str(home)}
    settings = ["--region", "cn-north-4", "--bucket", "obs://lab/jobs", "--flavor", "modelarts.vm.cpu.2u"]
    command(
        "login", "--profile=lab", "--backend=modelarts", *settings, env={"PATH": os.environ["PATH"], **keys}
    )


def _store_template_checkpoint(output, path):
    sys.path.insert(0, str(ENTRYPOINTS))
    os.environ["JOBKIT_OUTPUT"] = str(output)
    toy_trainer().fit()
    shutil.copy(output / "step-0000005.ckpt", path)


def _forget_machine(kept, scratch):
    """Take this machine's name and paths out of the records, and return the files that had some."""
    places = "|".join(re.escape(str(path)) for path in (scratch, sys.prefix, ROOT, sys.base_prefix))
    host = re.escape(socket.gethostname())
    changed = []
    for file in (path for path in kept.rglob("*") if path.is_file()):
        before = file.read_bytes()
        after = re.sub(places.encode(), PLACE.encode(), before)
        after = re.sub(rf'("host": "| on ){host}\b'.encode(), rf"\g<1>{HOST}".encode(), after)
        if after != before:
            file.write_bytes(after)
            changed.append(file)
    return changed


if __name__ == "__main__":
    main()

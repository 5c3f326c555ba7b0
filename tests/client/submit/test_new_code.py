"""`jobkit resume --code` mends a run's code and keeps its progress."""

import dataclasses
import tarfile

import pytest

import jobkit
from jobkit.client.submit.bundle import build_bundle
from jobkit.client.submit.code_changes import edited_since
from tests.support.cli import jobkit as command
from tests.support.jobs import log_of
from tests.support.runs import record_attempt, record_run

SCRIPT = """
from jobkit import job
for step in range(int(Path(RESUME).read_text()) + 1 if RESUME else 1, 4):
    if step == 3: raise ValueError("a bug")
    print("trained", step)
    (OUT / f"step-{step}.txt").write_text(str(step))
    job.commit(OUT / f"step-{step}.txt", step=step)
"""


@pytest.mark.slow
def test_a_mended_script_goes_on_from_its_checkpoint(jobs, invoke, monkeypatch, s3_bucket, tmp_path):
    monkeypatch.chdir(jobs.code)
    monkeypatch.setenv("JOBKIT_BUCKET", f"s3://{s3_bucket}")
    (jobs.code / "data").mkdir()
    (jobs.code / "data/a.txt").write_text("an input, and so no code")
    run = jobs.submit(SCRIPT, inputs={"data": "./data"})
    old = run.wait(300).run
    assert f"jobkit resume {run.id} --code .  #" in invoke("status", run.id).stderr
    script = jobs.code / "train.py"
    script.write_text(script.read_text().replace("step == 3", "False"))
    assert "old code, without your changes to train.py" in command("resume", run.id, code=1).stderr
    assert "new code: changed train.py." in command("resume", run.id, "--code", ".").stderr

    run = jobkit.get_run(run.id)
    assert log_of(run, attempt=3) == "trained 3\n"
    changes = [{"key": "code", "before": old.code, "after": run.run.code, "attempt": 3}]
    assert run.status().to_json()["changes"] == changes
    assert (
        f"code from {old.code[:12]} to {run.run.code[:12]}, since attempt 3"
        in invoke("status", run.id).stdout
    )
    assert "only with a change" in invoke("resume", run.id, "--code", ".", code=2).stderr

    storage, bundles = run.session.storage, [old.paths.code(one.code) for one in (old, run.run)]
    invoke("gc", "--older-than", "0s", "--yes")
    storage.download_file(bundles[0], tmp_path / "old")
    with tarfile.open(tmp_path / "old") as tar:
        assert b"step == 3" in tar.extractfile("code/train.py").read()
    assert storage.stat(bundles[1])
    invoke("rm", run.id, "--yes")
    invoke("gc", "--older-than", "0s", "--yes")
    assert not any(map(storage.stat, bundles))


@pytest.mark.slow
def test_a_config_that_the_script_rewrote_does_not_undo_the_mended_one(jobs):
    script = """
        for name in ("config.yaml", "other.yaml"):
            print(Path(name).read_text())
            Path(name).write_text(Path(name).read_text() + " rewritten")
        sys.exit(ATTEMPT == 1)
        """
    for name in ("config.yaml", "other.yaml"):
        (jobs.code / name).write_text("old")
    run = jobs.submit(script)
    run.wait(300)
    (jobs.code / "config.yaml").write_text("mended")
    run.resume(code=jobs.code).wait(300)
    assert log_of(run, attempt=2) == "mended\nold rewritten\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_from_windows_counts_as_edited_only_if_it_was(session, tmp_path, encoding):
    (folder := tmp_path / "code").mkdir()
    (folder / "train.py").write_bytes(b"#!/usr/bin/env python\r\nprint(1)\r\n")
    (folder / "train.sh").write_bytes("python train.py\r\n".encode(encoding))
    with build_bundle(folder) as bundle:
        run = dataclasses.replace(record_run(session), code=bundle.digest, code_folder=str(folder))
        session.storage.upload_file(bundle.path, run.paths.code(run.code))
    assert edited_since(session.storage, run) == []
    (folder / "train.sh").write_bytes("python train.py --fast\r\n".encode(encoding))
    assert edited_since(session.storage, run) == ["train.sh"]


def test_a_folder_that_cannot_be_the_runs_code_is_refused(session, invoke, tmp_path):
    run = record_run(session)
    run.job.run[:] = ["bash", "train.sh"]
    session.save(record_attempt(session, run, end="error"))
    (folder := tmp_path / "code").mkdir()
    assert "is no folder" in invoke("resume", run.id, "--code", folder / "x", code=2).stderr
    assert "not in the code folder" in invoke("resume", run.id, "--code", folder, code=2).stderr
    (folder / "train.sh").write_text("torchrun train.py\n")
    assert "would change 'launch'" in invoke("resume", run.id, "--code", folder, code=2).stderr
    assert session.load(run.id) == run

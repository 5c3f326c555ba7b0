"""Finding a run again: by its origin, by filters and as "last". And going on with other settings."""

import dataclasses
import json
import os
import subprocess
import time

import pytest

import jobkit
from jobkit.client.cleanup.removal import plan_removal, remove
from jobkit.client.cleanup.selection import select
from jobkit.client.config.session import Session
from jobkit.client.submit.origin import git_state
from jobkit.errors import UsageError
from jobkit.model.manifest import Manifest, checkpoint_id
from jobkit.runstore.choosing import latest
from tests.support.jobs import log_of
from tests.support.runs import record_attempt, record_run

TRAINER = """
from jobkit import job
params = dict(word[2:].split("=") for word in sys.argv[1:])
done = int(Path(RESUME).read_text()) if RESUME else 0
for epoch in range(done + 1, int(params["epochs"]) + 1):
    assert epoch == 1 or int(params["batch"]) <= 16, "out of memory"
    print("epoch", epoch, "batch", params["batch"])
    (OUT / f"epoch-{epoch}.pt").write_text(str(epoch))
    job.commit(OUT / f"epoch-{epoch}.pt")
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.check_output(
        ["git", *identity, *arguments], cwd=folder, env=environment, text=True
    ).strip()


def commit_all(folder):
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        git(folder, *arguments)
    return git(folder, "rev-parse", "HEAD")


def test_the_commit_and_whether_the_tree_differs_from_it(stage, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(stage.folder))
    assert git_state(stage.job) is None
    git(stage.job, "init", "-q")
    assert git_state(stage.job) is None
    commit = commit_all(stage.job)
    assert vars(git_state(stage.job)) == {"commit": commit, "dirty": False}
    (stage.job / "untracked.py").touch()
    assert git_state(stage.job).dirty


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--name", "NET"], "resnet convnet"),
        (["--name", "*t", "--user", "second"], "bert"),
        (["--param", "lr=0.001"], "resnet bert"),
        (["--param", "lr=1e-3", "--param", "params.steps=[1, 2]"], "resnet"),
        (["--user", "me", "--limit", "1"], "resnet"),
        (["--newer-than", "2d"], "resnet bert"),
        (["--older-than", "12h", "--newer-than", "2"], "bert"),
        (["--param", "absent=1"], ""),
    ],
)
def test_list_filters(session, invoke, monkeypatch, flags, expected):
    monkeypatch.setenv("JOBKIT_USER", "first")
    runs = [
        ("resnet", {"lr": "1e-3", "steps": ["1", "2"]}, "first", 0),
        ("bert", {"lr": "0.001"}, "second", 1),
        ("convnet", {"lr": "0.1"}, "first", 3),
    ]
    for name, params, user, days in runs:
        record_run(session, name, {"params": params}, user=user, created=time.time() - days * 86400)
    ids = invoke("list", "--ids", *flags).stdout.split()
    assert [run_id.partition("-")[0] for run_id in ids] == expected.split()


def test_last_is_this_machines_newest_run(session, invoke, monkeypatch, tmp_path):
    assert "no last run" in invoke("status", "last", code=2).stderr
    first, second = (record_attempt(session, record_run(session)) for _ in range(2))
    elsewhere = record_run(Session(str(tmp_path / "other")))
    with monkeypatch.context() as patch:
        patch.setenv("JOBKIT_HOME", str(tmp_path / "colleague"))
        record_run(session, "last")
    assert jobkit.get_run("last").id == jobkit.get_run("run://last").id == elsewhere.id
    assert second.id in invoke("rm", "last", "--yes", "--bucket", session.bucket).stdout
    assert json.loads(invoke("status", "last", "--json", "--bucket", session.bucket).stdout)["id"] == first.id


def test_an_export_is_no_longer_the_latest_once_the_run_has_trained_on():
    def save(attempt, name, **fields):
        return Manifest(checkpoint_id(attempt, 1, 0), name, name, "", False, attempt, 0, 0, **fields)

    assert (
        latest([save(2, "epoch-3.pt", has_state=True), save(1, "model.pt", final=True)])[0].name
        == "epoch-3.pt"
    )


@pytest.mark.slow
def test_a_run_goes_on_with_a_smaller_batch_and_then_for_more_epochs(jobs, invoke, session, monkeypatch):
    monkeypatch.setenv("JOBKIT_USER", "first")
    job = jobs.write(TRAINER, run="python train.py ${{params}}", params={"batch": 64, "epochs": 3})
    commit = commit_all(jobs.code)
    run = jobkit.submit(job)
    assert run.wait(300).state == "failed"
    assert "Add --code" in invoke("resume", "last", "--set", "packages=tqdm", code=2).stderr
    for fixed in ("resources.nodes=2", f"inputs.data={jobs.code}"):
        assert "keeps for life" in invoke("resume", "last", "--set", fixed, code=2).stderr
    assert run.resume(set={"batch": 16}).wait(300).state == "succeeded"
    with pytest.raises(UsageError, match="only with a change"):
        run.resume(set={"batch": 16})
    follower = record_run(session, after=[run.id])
    assert follower.id in invoke("resume", run.id, "--set", "epochs=4", code=2).stderr
    record_attempt(session, follower)
    invoke("rm", run.id, "--checkpoints", "--yes")
    invoke("gc", "--older-than", "0", "--yes")
    assert [one.name for one in run.checkpoints()] == ["epoch-3.pt"]
    invoke("resume", run.id, "--set", "epochs=4", "--detach")
    status = jobkit.get_run("last").wait(300).to_json()
    epochs = [line for line in log_of(run).splitlines() if line.startswith("epoch ")]
    assert epochs == ["epoch 1 batch 64", "epoch 2 batch 16", "epoch 3 batch 16", "epoch 4 batch 16"]
    assert (status["state"], status["checkpoint"]["name"]) == ("succeeded", "epoch-4.pt")
    assert (status["user"], status["git"]) == ("first", {"commit": commit, "dirty": False})
    assert status["changes"] == [
        {"key": "params.batch", "before": "64", "after": "16", "attempt": 2},
        {"key": "params.epochs", "before": "3", "after": "4", "attempt": 3},
    ]
    assert "params.batch from 64 to 16, since attempt 2" in invoke("status", "last").stdout


def test_a_run_with_two_entries_in_the_index_is_listed_once_and_removed_whole():
    session = Session()
    run, other = record_run(session), record_run(session)
    session.add(dataclasses.replace(run, created=other.created + 60))
    session.save(run)
    assert sorted(status.id for status in jobkit.list_runs()) == sorted([run.id, other.id])
    assert jobkit.get_run(run.id[:-1]).id == run.id
    record_attempt(session, run)
    remove(plan_removal(select(session, [run.id])))
    assert [entry.run_id for entry in session.index()] == [other.id]

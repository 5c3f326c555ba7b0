"""A newcomer's likely mistakes get a message with the cause and the next step."""

import dataclasses
import re

import pytest
import yaml

from jobkit.client.config.folders import default_bucket
from jobkit.client.jobfile import load_job
from jobkit.client.runs.sweeps import save_sweep
from jobkit.errors import UsageError
from jobkit.model.manifest import Manifest, checkpoint_id
from jobkit.model.resolved_job import Checkpoints
from jobkit.model.sweep import Sweep
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.storage.faults import DeniedError, http_error
from tests.support.runs import record_attempt, record_run

LOGIN = ["login", "--endpoint", "http://127.0.0.1:9", "--obs-endpoint", "http://127.0.0.1:9"]


@pytest.mark.parametrize(
    ("by", "end", "metrics", "expected"),
    [
        (
            "accuracy",
            "succeeded",
            {"loss": 1, "acc": 1},
            "No run has logged 'accuracy'. They have: loss, acc.",
        ),
        ("accuracy", None, {"loss": 1, "acc": 1}, "'accuracy' so far. They have: loss, acc."),
        ("accuracy", None, {"loss": 1}, None),  # the first evaluation is still to come
        ("acc", "succeeded", {"loss": 1, "acc": 1}, None),
    ],
)
def test_a_sweep_says_that_its_metric_is_missing(session, invoke, by, end, metrics, expected):
    run = record_attempt(session, record_run(session, labels={"by": by}), end=end, metrics=metrics)
    save_sweep(session, Sweep("toy-sweep-abcdef", 0, [run.id], [{"x": "1"}], None, by=by))
    said = invoke("status", "toy-sweep-abcdef").stderr
    assert expected in said if expected else "Warning" not in said


def test_a_run_without_checkpoints_names_the_files_passed_over(session, invoke, tmp_path):
    run = record_attempt(session, record_run(session))
    for name in ("agent_3.dump", "loss.png"):
        session.storage.write_bytes(f"{run.paths.output}/{name}", b"x")
    for said in (invoke("ckpt", "list", run.id), invoke("pull", f"{run.id}:latest", tmp_path, code=1)):
        assert "saves: agent_3.dump. If they are, name them in 'checkpoints.patterns'" in said.stderr


def test_checkpoints_show_the_metrics_and_counters_that_they_have(session, invoke, tmp_path):
    run = record_attempt(session, record_run(session, job={"checkpoints": Checkpoints(best="eval_loss")}))
    save = Manifest(checkpoint_id(1, 1, 0), "weights_8.npz", "a", "", True, 1, 0, 0, metrics={"val_loss": 1})
    CheckpointStore(session.storage, run).publish(save)
    assert "They have: val_loss." in invoke("pull", f"{run.id}:best", tmp_path, code=1).stderr
    assert invoke("ckpt", "list", run.id).stdout.split()[:3] == ["NAME", "ID", "FILES"]
    CheckpointStore(session.storage, run).publish(dataclasses.replace(save, epoch=8))
    assert invoke("ckpt", "list", run.id).stdout.split()[:4] == ["NAME", "ID", "EPOCH", "FILES"]


def test_a_refusal_without_a_reason_has_a_next_step():
    error = http_error("obs://lab/index/", 403, "", "")
    assert isinstance(error, DeniedError) and "Check that the keys" in str(error)
    assert "Check the endpoint" in str(http_error("obs://lab/index/", 400, "", ""))


def test_login_says_where_runs_go_and_refuses_placeholders(invoke, session, monkeypatch):
    monkeypatch.setenv("HUAWEICLOUD_SDK_AK", "dummy")
    monkeypatch.setenv("HUAWEICLOUD_SDK_SK", "dummy")
    run = record_attempt(session, record_run(session))
    said = invoke(*LOGIN, "--bucket", "obs://lab/jobkit").stderr
    earlier = re.search(r"add: --bucket (.*)", said)[1]
    assert "even with --backend local" in said and earlier == str(default_bucket())
    assert run.id in invoke("list", "--bucket", earlier).stdout
    assert "--bucket" not in invoke("login", "--flavor", "modelarts.vm.cpu.8u").stderr
    assert "`jobkit flavors`" in invoke("login", "--flavor", "FLAVOR", code=2).stderr
    assert "`jobkit engines`" in invoke("login", "--engine", "<engine>", code=2).stderr


@pytest.mark.parametrize(
    ("flag", "fix"),
    [
        ("run=python train.py --out ${output}", "Write ${{output}}"),
        ('run=python train.py --out="$output/a"', "Write ${{output}}"),
        ("x=run://toy-abcdef/latest", "jobkit resume RUN --code"),
        ("run=python train.py --init=run://toy-abcdef/best", "--input start=run://toy-abcdef/best"),
    ],
)
def test_what_would_reach_the_script_as_text_is_refused(stage, flag, fix):
    with pytest.raises(UsageError, match=re.escape(fix)):
        load_job(str(stage.job), sets=[flag])


@pytest.mark.parametrize("line", ["python train.py log=${output}", "bash -c 'output=a; ls ${output}'"])
def test_hydra_and_a_shell_keep_their_own_variables(stage, line):
    assert "${output}" in load_job(str(stage.job), sets=[f"run={line}"]).job.run[-1]


def test_a_dry_run_begins_with_the_command_and_leaves_out_defaults(stage, invoke):
    shown = invoke("submit", stage.job, "--dry-run", "--set", "checkpoints.keep=2").stdout
    assert shown.startswith("command: python train.py --x=1 --gate=none\n")
    job = yaml.safe_load(shown)["job"]
    assert job["checkpoints"] == {"keep": 2} and "timeouts" not in job


def test_a_drafts_metrics_line_works_once_it_is_uncommented(tmp_path, invoke):
    (tmp_path / "train.py").write_text("print('epoch 1 loss 0.5')")
    assert "metrics.patterns" in invoke("init", "--from", tmp_path / "train.py").stderr
    job = tmp_path / "job.yaml"
    job.write_text(job.read_text().replace("# metrics:", "metrics:"))
    (pattern,) = load_job(str(job)).job.metric_patterns
    assert re.search(pattern, "epoch 1 loss 0.5").groupdict() == {"step": "1", "loss": "0.5"}

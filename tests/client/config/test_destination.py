"""Where a job goes, and what a dry run refuses."""

import json
import sys

import pytest
from click.testing import CliRunner

from jobkit.cli.main import cli
from jobkit.client.config.profiles import profile_path

FLAVOR = "resources: {flavor: modelarts.pool.visual.8xlarge}"
NOWHERE = "http://127.0.0.1:9"


@pytest.fixture
def submit(tmp_path):
    def submit(keys, *flags, profile=""):
        (tmp_path / "code").mkdir(exist_ok=True)
        (tmp_path / "code" / "job.yaml").write_text(f"run: echo\n{keys}")
        if profile:
            profile_path("default").parent.mkdir(parents=True, exist_ok=True)
            profile_path("default").write_text(profile)
        return CliRunner().invoke(cli, ["submit", str(tmp_path / "code"), *flags], catch_exceptions=False)

    return submit


@pytest.mark.parametrize("profile", ["", "options: {modelarts: {flavor: f}}", "backend: local"])
def test_a_job_with_a_flavor_runs_here_only_when_told_to(submit, profile):
    refused = submit(FLAVOR, profile=profile)
    assert refused.exit_code == 2 and "would run on this machine" in refused.stderr
    for keys, flags in ((FLAVOR, ["--backend=local"]), ("", [])):
        assert json.loads(submit(keys, *flags, "--dry-run", "--json").stdout)["backend"] == "local"


@pytest.mark.slow
def test_a_detached_submission_says_where_it_went(submit):
    done = submit("", "--detach")
    assert f"Submitted {done.stdout.strip()} (local)" in done.stderr
    assert CliRunner().invoke(cli, ["wait", done.stdout.strip()]).exit_code == 0


@pytest.mark.parametrize(
    "keys, flags, reason",
    [
        ("secrets: [NOT_SET_HERE]", [], "NOT_SET_HERE is not set"),
        ("options: {local: {python: no-such-python}}", [], "cannot run"),
        ("image: lab/a:1", ["--backend=kubernetes"], "Pods cannot see the bucket"),
        ("", ["--bucket=s3://lab/runs"], "No keys were found for s3://"),
        ("inputs: {data: 'sample://digits'}", [], "needs the module 'sklearn'"),
    ],
)
def test_a_dry_run_refuses_what_a_submission_does(submit, monkeypatch, keys, flags, reason):
    monkeypatch.setenv("AWS_ENDPOINT_URL", NOWHERE)
    monkeypatch.setitem(sys.modules, "sklearn", None)
    dry, real = submit(keys, *flags, "--dry-run"), submit(keys, *flags)
    assert (dry.exit_code, dry.stderr, dry.stdout) == (2, real.stderr, "")
    assert reason in dry.stderr

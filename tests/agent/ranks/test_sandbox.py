"""The private /cache and /tmp: in whole runs, and by each method, as root and not."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobkit.agent.ranks.sandbox import Sandbox
from jobkit.compat import private_root
from jobkit.model.resolved_job import ResolvedJob
from tests.support.cli import JOBKIT
from tests.support.programs import conda_program, debian_program, unavailable

pytestmark = pytest.mark.slow

LOOK = """\
import os, sys
from jobkit import job
print("saw", [os.path.exists(path) for path in (sys.argv[1], "/cache/marker", "/tmp/marker")])
os.makedirs("/cache/forgotten")
for path in ("/cache/marker", "/tmp/marker", "/cache/forgotten/a.ckpt", "/cache/out/b.ckpt", "/cache/out/notes"):
    with open(path, "w") as file:
        file.write(path)
job.commit("/cache/out/b.ckpt", wait=100)
sys.exit(job.attempt() == 1)
"""


def test_a_launch_script_is_judged_as_it_is_outside(jobs):
    shutil.copy(shutil.which("false"), jobs.code / "fit")
    (jobs.code / "run.sh").write_text("python train.py; ./fit | cat")
    status = jobs.submit("", run="bash run.sh", sandbox=True).wait()
    assert (status.state, status.message) == ("failed", "Rank 0 (fit) exited with code 1.")


def test_each_node_and_attempt_starts_empty_and_loses_nothing(folder_lab, private_home):
    lab, had_cache = folder_lab, os.path.exists("/cache")
    (lab.code / "look.py").write_text(LOOK)
    with tempfile.NamedTemporaryFile(dir="/tmp") as old_marker:
        job = {"run": ["python", "look.py", old_marker.name], "outputs": "/cache/out/"}
        run = lab.submit(**job, restart={"after": "error"})
    assert run["attempt"] == 2
    assert "True" not in lab.logs(run)
    assert lab.logs(run).count("saw [False, False, False]") >= 3
    assert {name for name, _ in lab.checkpoints(run)} == {"out/b.ckpt"}
    assert lab.keys(f"{run['url']}/output") == ["@node1/out/notes", "out/notes"]
    assert "/cache/forgotten/a.ckpt where nothing is shipped" in lab.said
    assert len(list(private_home.rglob("unshipped-2/cache/forgotten/a.ckpt"))) == 2
    assert (list(private_home.rglob("private-*")), os.path.exists("/cache")) == ([], had_cache)


def test_a_machine_that_forbids_it_says_what_to_do(folder_lab):
    """The whole run is inside a user namespace that may make no further ones."""
    (folder_lab.code / "job.yaml").write_text("run: python toy.py\nsandbox: true")
    forbid = 'for kind in user mnt; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"'
    if subprocess.run(["unshare", "-Ur", "true"]).returncode:
        unavailable("this machine has no user namespaces")
    submit = [*JOBKIT, "submit", folder_lab.code]
    done = subprocess.run(
        ["unshare", "-Ur", "sh", "-ec", forbid, "-", *submit], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "this machine forbids them" in done.stdout
    assert "install bubblewrap or allow user namespaces" in done.stdout


def test_a_machines_own_cache_is_hidden_except_for_jobkits_part(folder_lab, tmp_path, monkeypatch):
    """The machine with a /cache is itself such a view."""
    for name in ("root", "cache"):
        (tmp_path / name).mkdir()
    (tmp_path / "cache/download_input.txt").touch()
    plan = {"root": str(tmp_path / "root"), "binds": {"/cache": str(tmp_path / "cache")}, "links": {}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    job = {"run": "python marker_barrier.py", "sandbox": True, "outputs": "/cache/output"}
    url_map = {"obs://old-lab/": folder_lab.store, "obs://old-lab/out/": "${{output_url}}"}
    (folder_lab.code / "job.yaml").write_text(json.dumps({**job, "url_map": url_map}))
    monkeypatch.delenv("JOBKIT_CACHE")
    view = [sys.executable, "-I", private_root.__file__, "namespaces", tmp_path / "plan.json"]
    run = json.loads(subprocess.check_output([*view, *JOBKIT, "submit", folder_lab.code, "--json"]))
    assert [json.loads(data)["weights"] for _, data in folder_lab.checkpoints(run)] == [3, 6, 9]
    assert sorted(os.listdir(tmp_path / "cache")) == ["download_input.txt", "jobkit"]


def test_a_pod_that_forbids_it_uses_its_own_folders(tmp_path, monkeypatch):
    notices = []
    run = SimpleNamespace(
        job=ResolvedJob("job", [], sandbox=True), backend="kubernetes", url="s3://lab/runs/a"
    )
    workspace = SimpleNamespace(folder=tmp_path)
    monkeypatch.setattr(private_root, "METHODS", ())
    monkeypatch.setattr(os, "access", lambda path, mode: True)
    sandbox = Sandbox(SimpleNamespace(run=run, workspace=workspace, attempt=1, notify=notices.append))
    sandbox.prepare()
    assert (sandbox.outside(Path("/cache/out")), os.listdir(tmp_path)) == (Path("/cache/out"), [])
    assert "the Pod's own /cache" in notices[0]


@pytest.fixture
def open_folder():
    """One that an unprivileged user can reach, unlike pytest's."""
    folder = Path("/tmp", f"jobkit-test-{uuid.uuid4().hex}")
    for path in (folder, folder / "root", folder / "cache", folder / "tmp"):
        path.mkdir()
        path.chmod(0o777)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    "user", [None, pytest.param(65534, marks=pytest.mark.extended)], ids=["as is", "nobody"]
)
@pytest.mark.parametrize("method", private_root.METHODS)
def test_a_stopped_rank_has_time_to_save(open_folder, method, user, monkeypatch):
    if user and os.geteuid():
        pytest.skip("already unprivileged")
    if user:  # who may not be able to read the checkout
        debian_program("bwrap", "bubblewrap")
        python = debian_program("/usr/bin/python3", "python3-minimal")
    else:
        monkeypatch.setenv("PATH", str(conda_program("bwrap", "bubblewrap").parent), prepend=":")
        python = sys.executable
    binds = {"/tmp": str(open_folder / "tmp"), str(open_folder): str(open_folder)}
    plan = {
        "root": str(open_folder / "root"),
        "binds": binds,
        "links": {"/cache": str(open_folder / "cache")},
    }
    (open_folder / "plan.json").write_text(json.dumps(plan))
    script = "trap 'sleep 0.2; id -u > /cache/saved; exit 7' TERM; ls /tmp; while :; do sleep 0.1; done"
    entry = shutil.copy(private_root.__file__, open_folder)
    command = [python, "-I", "-S", entry, method, open_folder / "plan.json", "sh", "-c", script]
    with subprocess.Popen(
        command,
        cwd=open_folder,
        user=user,
        group=user,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as rank:
        seen = rank.stdout.readline()
        os.killpg(rank.pid, signal.SIGTERM)
    assert (seen, rank.returncode) == (f"{open_folder.name}\n", 7)
    assert (open_folder / "cache/saved").read_text() == f"{user or os.geteuid()}\n"

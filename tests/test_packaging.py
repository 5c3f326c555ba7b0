"""jobkit as users install it: outside the checkout, from a wheel or a git URL, on an old or a new Python."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
import zlib
from configparser import ConfigParser
from pathlib import Path

import pytest

from tests.support.job_files import write_files
from tests.support.programs import ROOT, conda_program

pytestmark = pytest.mark.extended
OLDEST, NEWEST = "3.10", "3.15"
JOB = "run: python train.py\ninputs: {data: ./data}\n"
SCRIPT = """\
import sys
from jobkit import job
print("Python %d.%d read" % sys.version_info[:2], (job.input_path("data") / "a.txt").read_text())
job.log_metrics(loss=0.5, step=1)
if job.rank() == 0:
    (job.output_dir() / "step-1.ckpt").write_text("weights")
"""
COMMANDS = (
    *("--help", "submit job.yaml --nodes 2", "list", "why last", "logs last", "logs last --platform"),
    *("metrics last", "pull last:latest pulled", "report last", "pack data packed", "sync-data packed copy"),
    *("sweep job.yaml --grid env.X=1,2", "doctor", "du"),
)


def run(*command, code=0, with_errors=False, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + (done.stderr if with_errors else "")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("jobkit", "entrypoints", "templates"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init", "-q")
    run(*git, "add", ".")
    run(*git, "commit", "-qm", "Copy")
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "-w",
        folder,
        shutil.copytree(source, folder / "copy"),
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_and_only_the_jobkit_package(source, wheel):
    tracked = [name for name in run("git", "-C", source, "ls-files").splitlines() if "/" in name]
    expected = {name if name.startswith("jobkit/") else f"jobkit/{name}" for name in tracked}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_runs_from_an_installed_copy(origin, source, wheel, tmp_path):
    """The libraries are borrowed from this environment, since MindSpore alone takes 2.5 GB."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    libraries = Path(pytest.__file__).parents[1]
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("libraries.pth").write_text(str(libraries))
    wanted = f"{wheel}[train]" if origin == "wheel" else f"git+file://{source}"
    run(python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", wanted, cwd=tmp_path)
    assert run(python, "-c", "import jobkit; print(jobkit.__file__)", cwd=tmp_path).startswith(str(tmp_path))
    small = ["--set", "arch=resnet18", "--set", "image_size=32", "--set", "epochs=3"]
    result = json.loads(
        run(tmp_path / "env/bin/jobkit", "submit", "resnet-lincls", *small, "--json", cwd=tmp_path)
    )
    assert result["metrics"]["top1"] > 0.5
    inspected = run(tmp_path / "env/bin/jobkit", "ckpt", "inspect", f"{result['id']}:latest", cwd=tmp_path)
    assert "conv1.weight" in inspected


def installed_on(version, wheel, folder):
    """The `jobkit` command in a new environment of that Python, which borrows libraries that are installed once."""
    settings = ConfigParser()
    settings.read(ROOT / "setup.cfg")
    libraries = settings["options"]["install_requires"].split()
    python = conda_program("python", f"python={version}", "pip")
    shared = python.parents[1] / f"libraries-{zlib.crc32(' '.join(libraries).encode()):08x}"
    if not shared.exists():
        run(
            python, "-m", "pip", "install", "-q", "--no-compile", "--target", folder / "libraries", *libraries
        )
        shutil.move(folder / "libraries", shared)
    run(python, "-m", "venv", "--without-pip", folder / "env")
    (folder / f"env/lib/python{version}/site-packages/libraries.pth").write_text(str(shared))
    run(python, "-m", "pip", "--python", folder / "env", "install", "-q", "--no-index", wheel)
    return folder / "env/bin/jobkit"


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_client_and_a_job_run_without_warnings(version, wheel, tmp_path):
    command = installed_on(version, wheel, tmp_path)
    project = tmp_path / "project"
    write_files(project, {"train.py": SCRIPT, "data/a.txt": "meow", "job.yaml": JOB})
    # Each process shows its warnings. Those of the agents reach the platform's log.
    env = {**os.environ, "PYTHONWARNINGS": "default::DeprecationWarning,default::SyntaxWarning"}
    printed = {}
    for line in COMMANDS:
        printed[line] = run(command, *line.split(), cwd=project, env=env, with_errors=True)
        assert "Warning" not in printed[line], printed[line]
    assert printed["logs last"].count(f"Python {version} read meow") == 2
    assert (project / "pulled/step-1.ckpt").read_text() == "weights"
    assert (project / "copy/a.txt").read_text() == "meow"


def test_mindspore_is_refused_with_the_reason_on_the_newest_python(wheel, tmp_path):
    command = installed_on(NEWEST, wheel, tmp_path)
    refusal = run(command, "submit", "resnet-lincls", cwd=tmp_path, code=2, with_errors=True)
    assert f"is Python {NEWEST}" in refusal and "Python 3.10 to 3.12" in refusal
    pip = [conda_program("python", f"python={NEWEST}", "pip"), "-m", "pip", "--python", tmp_path / "env"]
    for extra in ("train", "federated"):
        refusal = run(*pip, "install", "--no-index", f"{wheel}[{extra}]", code=1, with_errors=True)
        assert "needs.python.3.10.to.3.12" in refusal.splitlines()[-1]

"""What jobkit itself writes into a code folder does not become code, unless the job needs it."""

import subprocess
import tarfile

import pytest

import jobkit
from jobkit.client.config.session import Session
from jobkit.client.schedule.sweeps import plan_sweep
from jobkit.client.submit.submission import JobFlags, order_job, prepare
from jobkit.client.submit.tickets import Reservation
from tests.support.runs import record_attempt, record_run


@pytest.fixture
def finished(session):
    run = record_attempt(session, record_run(session))
    for name in ("model.pt", "step-5/state.pt"):
        session.storage.write_bytes(f"{run.paths.output}/{name}", b"weights")
    return jobkit.RunHandle(session, run)


def names_in(run):
    with tarfile.open(run.paths.code(run.code).removeprefix("file://")) as tar:
        return {name.removeprefix("code/") for name in tar.getnames() if name.startswith("code/")}


def shipped(stage, *sets):
    """The names in the job's bundle besides its own two files, and what the user is told."""
    told = []
    session = Session(notify=told.append)
    with Reservation(session) as reservation:
        run = prepare(session, order_job(session, stage.job, JobFlags(sets)), reservation)
    return names_in(run) - {"job.yaml", "train.py"}, "\n".join(told)


@pytest.mark.parametrize("dest", [".", "weights", "pulls/first", "权 重"])
def test_pulls_and_reports_are_left_out_with_the_folders_made_for_them(stage, finished, invoke, dest):
    invoke("pull", finished.id, stage.job / dest)
    invoke("report", finished.id, "-o", stage.job / "page.html")
    names, told = shipped(stage)
    assert names == set()
    assert "model.pt" in told and ".jobkitignore" in told


def test_a_folder_that_was_there_and_a_file_that_was_edited_are_the_users(stage, finished):
    (stage.job / "out").mkdir()
    finished.pull(stage.job / "out")
    assert shipped(stage)[0] == {"out"}
    (stage.job / "out/model.pt").write_text("pruned weights")
    (stage.job / "page.html").write_text("<html>")
    assert shipped(stage)[0] == {"out/model.pt", "page.html"}


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("net.py", "load('weights/model.pt')", {"weights/model.pt"}),
        ("net.py", "load(os.path.join(HERE, 'weights', 'model.pt'))", {"weights/model.pt"}),
        ("net.py", 'load(Path("weights") / "step-5")', {"weights/step-5/state.pt"}),
        ("net.yaml", "init: ./weights/model.pt", {"weights/model.pt"}),
        ("net.py", "weights = 1; save(f'{out}/model.pt')", set()),
        (".jobkitignore", "!/weights", {"weights/model.pt", "weights/step-5/state.pt"}),
    ],
)
def test_a_pulled_file_that_the_code_names_is_shipped(stage, finished, file, text, expected):
    finished.pull(stage.job / "weights")
    (stage.job / file).write_text(text)
    assert shipped(stage)[0] - {file} == expected


def test_so_is_one_that_the_job_names_that_a_link_leads_to_or_that_git_tracks(stage, finished, session):
    for dest in "abcd":
        finished.pull(stage.job / dest, include="model.pt")
    names, told = shipped(stage, "x=a")
    assert names == {"a/model.pt"} and "Shipped with the code" in told
    with Reservation(session) as reservation:
        points = [{"x": "a/model.pt"}, {"x": "b/model.pt"}]
        plan = plan_sweep(session, stage.job, points, JobFlags(), None, reservation)
    assert all({"a/model.pt", "b/model.pt"} <= names_in(run) for run in plan.runs)
    (stage.job / "init.pt").symlink_to("c/model.pt")
    for words in (["init", "-q"], ["add", "d"]):
        subprocess.run(["git", *words], cwd=stage.job, check=True)
    assert shipped(stage)[0] == {"init.pt", "c/model.pt", "d/model.pt"}


@pytest.mark.slow
def test_a_sweep_is_the_same_after_a_pull_and_says_what_makes_it_new(stage, invoke, compiled_runtime):
    told = []

    def sweep():
        handle = jobkit.sweep(stage.job, grid={"x": [1]}, on_notice=told.append)
        return handle.wait(300).id

    first = sweep()
    invoke("pull", "last:best", stage.job / "weights")
    invoke("report", "last", "-o", stage.job)
    assert sweep() == first
    (stage.job / "notes.txt").touch()
    stage.describe("# edited")
    assert sweep() != first
    assert "What differs: changed job.yaml; added notes.txt." in "\n".join(told)

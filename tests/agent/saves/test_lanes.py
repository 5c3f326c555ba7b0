"""Whether a bare number in a file's name is a rank or a counter."""

import pytest

from jobkit.agent.saves.lanes import Lanes
from jobkit.agent.saves.progress import Line, Steps
from jobkit.model.file_names import read_name
from tests.support.jobs import log_of, names_of
from tests.support.waiting import wait_until


@pytest.mark.parametrize(("first", "second", "lane"), [(1, 0, 0), (0, 1, None)])
def test_a_silent_rank_may_save_before_the_step_is_logged(first, second, lane):
    steps = Steps()
    lanes = Lanes(range(2), 4, steps)
    steps.note(Line(0, {"step": "1"}, {}))
    lanes.read(read_name(f"model_{first}.pt"), now=0)
    steps.note(Line(0, {"step": "2"}, {}))
    assert lanes.read(read_name(f"model_{second}.pt"), now=0.1).lane == lane


@pytest.mark.slow
def test_a_first_save_whose_number_could_be_a_rank_has_its_score(jobs):
    script = """
        for step, score in enumerate([0.9, 0.5, 0.4] if RANK == 0 else [], 1):
            print(f"step {step} top1 {score}")
            (OUT / f"net-{step}.ckpt").write_text("weights")
            time.sleep(0.5)
    """
    patterns = [r"step (?P<step>\d+) top1 (?P<top1>\S+)"]
    run = jobs.submit(
        script, devices=2, checkpoints={"keep": 1, "best": "top1"}, metrics={"patterns": patterns}
    )
    assert run.wait().state == "succeeded"
    assert {save.name: save.metrics["top1"] for save in run.checkpoints()} == {
        "net-3.ckpt": 0.4,
        "net-1.ckpt": 0.9,
    }


def replay(story, ends_well=False):
    """The files that turn out to be saves of their own. "2" is a file, "0:5" a step of rank 0, "0:" a score."""
    steps = Steps()
    lanes = Lanes(range(4), 4, steps)
    for word in story.split():
        rank, is_line, step = word.partition(":")
        if is_line:
            steps.note(Line(int(rank), {"step": step} if step else {}, {"loss": 0.5}))
        else:
            lanes.read(read_name(f"net-{word}.ckpt"), now=0)
    if ends_well:
        lanes.end_well()
    return "".join(path[4] for path in lanes.take_mistaken())


@pytest.mark.parametrize(
    ("story", "ends_well", "parted"),
    [
        ("1 0:1 2 0:2 3", False, "12"),
        ("0:1 1:1 1 0:2 2:1 2 0:3 3:1 3", False, "12"),
        ("1 0:1 1:1 2:1 3:1 2 0:2 1:2 2:2 3:2 3", False, "12"),
        ("0 0:0 1 0:1 2", False, "01"),
        ("0: 1 0: 2 0: 3", True, "123"),
        ("0 0: 1 0: 2", True, "012"),
        ("0 1 2 3 4", False, "0123"),
    ],
)
def test_numbers_that_passed_for_ranks_turn_out_to_count_saves(story, ends_well, parted):
    assert replay(story, ends_well) == parted


@pytest.mark.parametrize(
    ("story", "ends_well"),
    [
        ("0: 1 0: 2 0: 3", False),  # rank 0 may be about to write
        ("1 0: 2 0: 3 0: 0", True),
        ("0 0: 1 0: 2 0: 3", True),
        ("0:1 1 2 0:2 3", False),
        ("1:1 2:1 3:1 1:2 2:2 3:2 1 0:1 2 0:2 3", False),  # rank 0 lags
        ("0:1 0 0:2 1:1 1 0:3 2:1 2 0:4 3:1 3", True),  # rank 0 runs ahead
        ("0 0:1 1 0:2 0:3 2", False),
        ("1 2 3", True),  # rank 0 only leads the others
        ("1 0: 2 0: 3 1 2 3", True),
        ("0 1 2 3 100", True),
    ],
)
def test_files_that_may_be_the_ranks_own_stay_together(story, ends_well):
    assert replay(story, ends_well) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "epochs"),
    [
        ("job.log_metrics(top1=epoch); save()", 3),
        ("save(); job.log_metrics(top1=epoch, step=epoch)", 3),
        ("job.log_metrics(top1=epoch); save()", 5),
    ],
)
def test_epochs_that_could_be_ranks_are_saves_with_their_own_scores(jobs, work, epochs):
    script = f"""
        from jobkit import job
        def save():
            time.sleep(0.1)
            (OUT / f"net-{{epoch}}.ckpt").write_text(f"epoch {{epoch}}")
            time.sleep(0.1)
        for epoch in range(1, {epochs} + 1) if RANK == 0 else []:
            {work}
            time.sleep(0.5)
    """
    run = jobs.submit(script, devices=4)
    assert run.wait().state == "succeeded"
    assert [([file.path for file in save.files], save.metrics) for save in run.checkpoints()] == [
        ([f"net-{epoch}.ckpt"], {"top1": epoch}) for epoch in range(epochs, 0, -1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("stem", ["rank", "model"])
def test_ranks_that_write_in_turn_between_scores_are_resumed_only_together(jobs, stem):
    script = f"""
        from jobkit import job
        if ATTEMPT == 3:
            sys.exit(print(Path(RESUME).name, sorted(file.read_text() for file in OUT.iterdir())))
        assert not RESUME
        for turn in [1, 2, 3, 0][: 2 + ATTEMPT]:
            if RANK == 0:
                job.log_metrics(loss=turn)
                time.sleep(0.2)
                flag(f"go-{{ATTEMPT}}-{{turn}}")
            if RANK == turn:
                await_flag(f"go-{{ATTEMPT}}-{{turn}}")
                (OUT / f"{stem}_{{RANK}}.pt").write_text(str(ATTEMPT))
                flag(f"written-{{ATTEMPT}}-{{turn}}")
            await_flag(f"written-{{ATTEMPT}}-{{turn}}")
        while ATTEMPT == 2 and not (FLAGS / "stored").exists():
            job.log_metrics(loss=0, step=(turn := turn + 1))
            time.sleep(0.1)
        time.sleep(0.5 if RANK == 0 else 600)
        sys.exit(1)
    """
    run = jobs.submit(script, devices=4, restart={"after": ["error"]})
    wait_until(lambda: names_of(run))
    jobs.flag("stored")
    assert run.wait().state == "succeeded", log_of(run)
    assert sorted(log_of(run, attempt=3).splitlines()) == [f"{stem}_{n}.pt {['2'] * 4}" for n in range(4)]

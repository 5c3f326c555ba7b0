"""Whether a bare number in a file's name is a rank or a counter."""

import pytest

from jobkit.agent.saves.lanes import Lanes
from jobkit.agent.saves.progress import Line, Steps
from jobkit.model.file_names import read_name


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

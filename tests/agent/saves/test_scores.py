"""Which save a score belongs to, where a log's order does not say."""

import pytest

pytestmark = pytest.mark.slow

# What Trainer prints and writes with `disable_tqdm`, where it evaluates more rarely than it saves.
TRAINER = """
    import json
    history = []
    for step in range(1, 8):
        if step in (2, 5):
            history.append({"eval_loss": {2: 0.123456, 5: 0.5}[step], "epoch": step / 10, "step": step})
            print({"eval_loss": f"{history[-1]['eval_loss']:.4g}", "epoch": str(step / 10)})
        if step in (3, 5, 7):
            folder = OUT / f"checkpoint-{step}"
            folder.mkdir()
            for name in ("pytorch_model.bin", "optimizer.pt", "rng_state.pth"):
                (folder / name).write_text(f"{name} {step}")
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history}))
        time.sleep(0.1)
    print({"eval_loss": "0.1", "epoch": "0.7"})  # of the best model, which it has loaded
"""


def scores_of(run, metric):
    assert run.wait().state == "succeeded"
    return {save.name: save.metrics.get(metric) for save in run.checkpoints()}


@pytest.mark.parametrize("metric", ["eval_loss", "mine"])
def test_a_trainer_save_has_only_the_score_of_its_own_step(jobs, metric):
    patterns = [r"'eval_loss': '(?P<mine>[\d.]+)"] * (metric == "mine")
    run = jobs.submit(
        TRAINER,
        nodes=2,
        checkpoints={"keep": 1, "best": metric, "goal": "min"},
        metrics={"patterns": patterns},
    )
    assert scores_of(run, metric) == {"checkpoint-7": None, "checkpoint-5": 0.5}

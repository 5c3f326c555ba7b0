"""Which save a score belongs to, where a log's order does not say."""

import pytest

import jobkit
from tests.support.jobs import names_of, notices_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# What Trainer prints and writes with `disable_tqdm`, where it evaluates at other steps than it saves.
TRAINER = """
    import json
    history = []
    for step in range(1, 8):
        if step in (2, 5):
            history.append({"eval_loss": {2: 0.123456, 5: 0.5}[step], "epoch": step / 10, "step": step})
            print({"eval_loss": f"{history[-1]['eval_loss']:.4g}", "epoch": str(step / 10)})
        if step in (1, 3, 5, 7):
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


# TensorBoard's own records, in a file that is flushed only when the script says so.
EVENTS = """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter
    files = {}
    def log(folder, tag, value, step):
        if folder not in files:
            (OUT / folder).mkdir(parents=True)
            files[folder] = open(OUT / folder / "events.out.tfevents.1.host", "wb")
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        RecordWriter(files[folder]).write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
    def flush():
        for file in files.values():
            file.flush()
"""


@pytest.mark.parametrize("order", ["save score", "score save"])
def test_the_best_is_kept_although_its_score_reaches_the_event_file_late(jobs, order):
    script = """
    for epoch, accuracy in enumerate([0.4, 0.3, 0.9, 0.6, 0.5], 1):
        for step in (2 * epoch - 1, 2 * epoch):
            log("logs", "train/loss", 1 / step, step)
        for action in sys.argv[1:]:
            time.sleep(0.05)
            if action == "save":
                (OUT / f"epoch-{epoch}.pt").write_text(f"epoch {epoch}")
            else:
                log("logs", "val/acc", accuracy, epoch)
                log("logs", "lr", 0.1, step)
        time.sleep(0.05)
        print("epoch", epoch + 1)
        if epoch == 2:
            flush()
        await_flag(f"stored-{epoch}")
    flush()
    """
    run = jobs.submit(
        EVENTS + script, run=f"python train.py {order}", checkpoints={"keep": 1, "best": "val/acc"}
    )
    for epoch in range(1, 6):
        wait_until(lambda epoch=epoch: epoch == 1 or f"epoch-{epoch}.pt" in names_of(run))
        jobs.flag(f"stored-{epoch}")
    assert scores_of(run, "val/acc") == {"epoch-5.pt": 0.5, "epoch-3.pt": 0.9}
    assert "No checkpoint has the metric" not in notices_of(run)


@pytest.mark.parametrize(
    "metric, scores", [("validation/loss", {3: 3, 2: 1}), ("loss", {3: None, 2: None, 1: None})]
)
def test_a_tag_in_several_folders_needs_its_folder(jobs, metric, scores):
    script = """
    for epoch, loss in enumerate([2, 1, 3], 1):
        log("logs/train", "loss", 1 / epoch, epoch)
        log("logs/validation", "loss", loss, epoch)
        flush()
        time.sleep(0.05)
        (OUT / f"epoch-{epoch}.pt").write_text(f"epoch {epoch}")
        print("epoch", epoch + 1)
        time.sleep(0.6)
    """
    run = jobs.submit(EVENTS + script, checkpoints={"keep": 1, "best": metric})
    assert scores_of(run, metric) == {f"epoch-{epoch}.pt": score for epoch, score in scores.items()}
    assert ("'logs/validation/loss'" in notices_of(run)) == (metric == "loss")


def test_a_trial_stops_early_by_a_metric_in_its_event_file(jobs):
    script = """
    log("logs/train", "epoch_acc", -float(sys.argv[1]), 0)
    log("logs/validation", "epoch_acc", float(sys.argv[1]), 0)
    flush()
    if sys.argv[1] == "1":
        time.sleep(20)
    for epoch in (1, 2):
        log("logs/validation", "epoch_acc", 5, epoch)
    flush()
    """
    job = jobs.write(EVENTS + script, params={"x": 0}, run="python train.py ${{params.x}}")
    sweep = jobkit.sweep(job, grid="x=2,3,1", stop_early=True, max_parallel=1)
    statuses = [run.wait() for run in sweep.runs]
    assert [status.state for status in statuses] == ["succeeded", "succeeded", "stopped-early"]
    assert "validation/epoch_acc was 1" in statuses[2].message

"""Event files, written by TensorBoard's own writer, as metrics and in TensorBoard."""

import io
import signal
import subprocess
import time

import numpy as np
import pytest
import requests
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

import jobkit
from jobkit.cli.views import describe_missing_metric
from jobkit.client.report.board import Board
from jobkit.client.runs.reader import RunReader
from jobkit.client.runs.sweeps import save_sweep
from jobkit.model.sweep import Sweep
from jobkit.runstore.event_records import read_scalars
from tests.support.cli import JOBKIT
from tests.support.runs import record_attempt, record_run
from tests.support.waiting import wait_until

NAME = "events.out.tfevents.1.host"


def events(*scalars, when=None, as_tensors=False):
    file = io.BytesIO()
    for step, tag, value in scalars:
        plain = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        summary = scalar_pb(tag, value) if as_tensors else plain
        RecordWriter(file).write(
            Event(wall_time=when or time.time(), step=step, summary=summary).SerializeToString()
        )
    return file.getvalue()


def store(session, run, path, data):
    session.storage.write_bytes(f"{run.paths.output}/{path}", data)


def points_of(run):
    return {name: curve.points() for name, curve in jobkit.get_run(run.id).curves().items()}


def test_runs_with_event_files_alone_are_ranked_and_drawn(session):
    runs = [record_attempt(session, record_run(session)) for _ in range(2)]
    for run, last in zip(runs, (0.7, 0.9), strict=True):
        scalars = events((0, "hp_metric", -1), (10, "val_acc", 0.5), (20, "val_acc", last))
        store(session, run, f"version_0/{NAME}", scalars + events((30, "val_acc", 1))[:-5])
    assert points_of(runs[1]) == {"val_acc": [(10, 0.5), (20, 0.9)]}
    assert jobkit.get_run(runs[1].id).status().metrics == {"val_acc": 0.9}
    assert jobkit.compare([run.id for run in runs]).best.id == runs[1].id
    assert jobkit.report([run.id for run in runs]).count("<polyline") == 2


@pytest.mark.parametrize("end", ["succeeded", None])
def test_a_sweep_finds_its_metric_in_event_files_beside_printed_ones(session, end):
    runs = [record_run(session, labels={"by": "val_acc"}) for _ in range(2)]
    for run, score in zip(runs, (0.7, 0.9), strict=True):
        record_attempt(session, run, end=end, metrics={"val_loss": score})
        store(session, run, NAME, events((10, "val_acc", score)))
    sweep = Sweep(
        "toy-sweep-abcdef", 0, [run.id for run in runs], [{"x": "1"}, {"x": "2"}], None, by="val_acc"
    )
    save_sweep(session, sweep)
    status = jobkit.get_sweep(sweep.id).status()
    assert describe_missing_metric(status) == ""
    assert not end or (status.compare().by, status.compare().best.id) == ("val_acc", runs[1].id)


def test_a_resumed_attempt_replaces_the_steps_that_it_went_back_on(session):
    run, earlier = record_run(session), time.time() - 100
    record_attempt(session, run, 1, "interruption", heard=earlier, final=False)
    record_attempt(session, run, 2)
    store(
        session, run, f"Jan01_a/{NAME}", events((1, "loss", 9), (2, "loss", 8), (3, "loss", 7), when=earlier)
    )
    store(session, run, f"Feb01_b/{NAME}", events((2, "loss", 6), (4, "loss", float("nan"))))
    assert points_of(run) == {"loss": [(1, 9), (2, 6), (4, None)]}


def test_folders_are_told_apart_unless_they_are_ranks_and_nothing_is_shown_twice(session):
    run = record_attempt(session, record_run(session), points=[(1, {"loss": 5, "eval_loss": 6})])
    store(session, run, f"runs/{NAME}", events((1, "train/loss", 5), (1, "eval/loss", 6)))
    for value, folder in enumerate(["rank_0", "rank_1", "@node1/rank_0"]):
        store(session, run, f"{folder}/{NAME}", events((1, "speed", value)))
    for value, folder in enumerate(["fit/train", "fit/validation"]):
        store(session, run, f"{folder}/{NAME}", events((1, "epoch_loss", value), as_tensors=True))
    store(session, run, f"damaged/{NAME}", b"no records at all, but text")
    expected = {"loss": 5, "eval_loss": 6, "speed": 0, "train/epoch_loss": 0, "validation/epoch_loss": 1}
    assert points_of(run) == {name: [(1, value)] for name, value in expected.items()}


def test_the_board_fetches_only_event_files_and_only_adds_to_its_copies(session, tmp_path):
    own, plain = record_run(session), record_run(session)
    board = Board([RunReader(session, run) for run in (own, plain)], tmp_path)
    store(session, own, "model.bin", b"weights")
    now = time.time()
    for steps in ([1], [1, 2, 3]):
        record_attempt(session, own, end=None)
        store(session, own, f"logs/{NAME}", events(*((step, "loss", step) for step in steps), when=1))
        record_attempt(session, plain, end=None, heard=now, points=[(step, {"loss": step}) for step in steps])
        board.refresh()
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert [[event.step for event in LegacyEventFileLoader(str(file)).Load()] for file in files] == [
        [1, 2, 3]
    ] * 2


@pytest.mark.slow
def test_the_real_tensorboard_shows_both_kinds_of_run(session, tmp_path, monkeypatch):
    own = record_attempt(session, record_run(session))
    store(session, own, f"logs/{NAME}", events((1, "loss", 4), (2, "loss", 3)))
    plain = record_attempt(session, record_run(session), points=[(1, {"loss": 2}), (2, {"loss": 1})])
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [*JOBKIT, "tensorboard", own.id, plain.id, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as board:
        try:
            url = board.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")

            def values(run):
                answer = requests.get(
                    f"{url}data/plugin/scalars/scalars", {"run": run, "tag": "loss"}, timeout=60
                )
                return answer.ok and [value for _, _, value in answer.json()]

            wait_until(lambda: values(f"{own.id}/logs") == [4, 3] and values(plain.id) == [2, 1])
        finally:
            board.send_signal(signal.SIGTERM)
    assert board.returncode == 0 and not list(tmp_path.glob("jobkit-*"))


@pytest.mark.parametrize("kind", ["float16", "float32", "float64", "int32", "int64", "bool"])
@pytest.mark.parametrize("is_raw", [False, True])
def test_a_tensor_of_any_type_is_read_as_tensorboard_reads_it(kind, is_raw):
    number = np.array(-3, "int64").astype(kind)
    tensor = make_tensor_proto(number)
    if is_raw:
        tensor = TensorProto(dtype=tensor.dtype, tensor_content=number.tobytes())
    others = [make_tensor_proto(other) for other in ([1.0, 2.0], "text")]
    summary = Summary(value=[Summary.Value(tag="损失", tensor=each) for each in (*others, tensor)])
    file = io.BytesIO()
    RecordWriter(file).write(Event(wall_time=1.5, step=-1, summary=summary).SerializeToString())
    file.seek(0)
    assert list(read_scalars(file, NAME)) == [(1.5, -1, "损失", float(make_ndarray(tensor)))]


def test_a_file_that_is_cut_or_damaged_anywhere_gives_its_whole_records():
    first, second = events((1, "loss", 2), when=1), events((300, "loss", 1), when=2, as_tensors=True)
    for cut in range(len(second)):
        file = io.BytesIO(first + second[:cut])
        assert (list(read_scalars(file, NAME)), file.tell()) == ([(1, 1, "loss", 2)], len(first))
        for byte in (b"\x00", b"\x08", b"\x0a", b"\xff"):
            damaged = io.BytesIO(first + second[:cut] + byte + second[cut + 1 :])
            assert list(read_scalars(damaged, NAME))[:1] == [(1, 1, "loss", 2)]

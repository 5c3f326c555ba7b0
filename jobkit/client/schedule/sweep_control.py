"""What is done to a sweep once it is recorded: watching it, cancelling it or one of its trials, and retrying it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

from jobkit.backends.base import SchedulerState
from jobkit.client.config.session import Session
from jobkit.client.runs.holds import GroupLocks
from jobkit.client.runs.local_copies import find_copies, keep_unsent_cancel
from jobkit.client.runs.reader import OUTAGE_SECONDS, PARALLEL_RUNS, RunReader
from jobkit.client.runs.state import RunStatus
from jobkit.client.runs.sweeps import SweepReader, SweepStatus, read_sweep, save_sweep
from jobkit.client.schedule import chains, control, dispatcher, workers
from jobkit.client.submit import submission
from jobkit.client.submit.code_changes import edited_since
from jobkit.errors import NotFoundError, StorageError, UsageError
from jobkit.model.run import Run
from jobkit.model.states import FailureKind, RunState
from jobkit.storage.pool import map_in_threads
from jobkit.units import count, some

_FASTEST_POLL = 0.1
_SLOWEST_POLL = 3.0


def watch_sweep(reader: SweepReader, timeout: float | None) -> Iterator[SweepStatus]:
    """Supervise the runs and yield their states until all have ended. This outlasts an outage of an hour."""
    began = reached = checked = time.monotonic()
    status = reader.status(control.supervise)
    _ensure_dispatchers(reader, status)
    while True:
        if status.done:
            workers.clear_away(reader, status.runs)
        yield status
        if status.done:
            return
        control.check_timeout(f"Sweep {status.id}", began, timeout)
        control.pause(began, _FASTEST_POLL, _SLOWEST_POLL)
        try:
            status, reached = reader.changes(control.supervise), time.monotonic()
            if reached - checked > dispatcher.CHECK_SECONDS:
                _ensure_dispatchers(reader, status)
                checked = reached
        except StorageError as error:
            if isinstance(error, NotFoundError) or time.monotonic() - reached > OUTAGE_SECONDS:
                raise
            reader.session.notify(f"The bucket cannot be read; the sweep goes on. {error}")


def cancel_sweep(reader: SweepReader, wait: bool) -> SweepStatus:
    """Stop the runs that are going, and drop those that have not started."""
    try:
        return _cancel_through_bucket(reader, wait)
    except StorageError as error:
        cancel_sweep_without_bucket(
            reader.session, reader.sweep.id, [one.run for one in reader.readers], error
        )


def cancel_sweep_without_bucket(
    session: Session, sweep_id: str, runs: list[Run], error: StorageError
) -> NoReturn:
    """Have the scheduler stop the runs. How each has ended is then unknown, so this ends in an error."""

    trials = [run for run in runs if run.submission.worker]
    runs = [run for run in runs if not (run.submission.worker or run.trials)]
    runs += [copy for copy in find_copies(f"{sweep_id}-w") if copy.trials]

    def stop(run: Run) -> int:
        with suppress(StorageError):
            control.cancel_without_bucket(session, run, error, wait=False)
            share = [trial for trial in trials if trial.submission.worker == run.id]
            for trial in share:
                keep_unsent_cancel(trial)
            return len(share) if run.trials else 1
        return 0

    # The held ones first, or each job that stops would make room for one of them.
    stopped = sum(map_in_threads(stop, [run for run in runs if not run.submission.handle], PARALLEL_RUNS))
    stopped += sum(map_in_threads(stop, [run for run in runs if run.submission.handle], PARALLEL_RUNS))
    raise StorageError(
        f"{error} {count(stopped, 'run')} of {sweep_id} could be stopped without the bucket. The others have ended "
        f"or are out of reach. When the bucket is back, run: jobkit cancel {sweep_id}"
    ) from error


def _cancel_through_bucket(reader: SweepReader, wait: bool) -> SweepStatus:
    statuses = reader.status(control.supervise).runs
    runs = dict(zip(reader.readers, statuses, strict=True))
    unfinished = [run for run in runs if not runs[run].done]
    # Those that wait come first, or each run that stops would make room for one of them.
    for has_started in (False, True):
        batch = [run for run in unfinished if runs[run].has_started == has_started]
        map_in_threads(control.request_cancel, batch, PARALLEL_RUNS)
    workers.stop_workers(reader, statuses)
    map_in_threads(lambda run: control.cancel_through_bucket(run, wait=False), unfinished, PARALLEL_RUNS)
    for run in unfinished if wait else ():
        control.cancel_through_bucket(run, wait=True)
    status = reader.status(control.supervise)
    workers.clear_away(reader, status.runs)
    return status


def cancel_run(reader: RunReader, wait: bool) -> RunStatus:
    """Stop one run. A worker that cannot read the bucket hears of nothing, so a new one takes over its other trials."""
    try:
        status = reader.status()
    except StorageError as error:
        return control.cancel_without_bucket(reader.session, reader.run, error, wait)
    if status.done or status.hold or not reader.run.submission.worker or reader.shares_bucket():
        return control.cancel(reader, wait)
    session, worker = reader.session, reader.job
    record = read_sweep(session, reader.run.labels["sweep"])
    assert record  # it is removed only with its runs
    sweep = SweepReader(session, record)
    going = {
        one.id for one in sweep.statuses() if one.run.submission.worker == worker.run.id and not one.done
    }
    session.notify(
        f"Worker {worker.run.id} cannot read the bucket, so it is replaced. Its other trials go on from their "
        f"checkpoints. If this command is interrupted, run: jobkit sweep --retry {record.id}"
    )
    control.request_cancel(reader)
    control.stop_scheduler_job(worker)
    began, timeouts = time.monotonic(), worker.run.job.timeouts
    while worker.ask_scheduler().state is not SchedulerState.ENDED:
        control.check_timeout(f"Worker {worker.run.id}", began, timeouts.save + timeouts.flush)
        control.pause(began, _FASTEST_POLL, _SLOWEST_POLL)
    lost = (FailureKind.INTERRUPTION, FailureKind.SETUP, FailureKind.FLUSH)
    _retry(
        SweepReader(session, record),
        lambda one: (
            one.id in going and one.state is RunState.FAILED and bool(one.cause and one.cause.kind in lost)
        ),
        None,
    )
    return control.supervise(reader)


def retry_sweep(reader: SweepReader, cancelled: bool, max_parallel: int | None) -> list[str]:
    """Hold the failed runs again, with `cancelled` those too, and return their ids."""
    check_max_parallel(max_parallel)
    states = (RunState.FAILED, RunState.CANCELLED) if cancelled else (RunState.FAILED,)
    return _retry(reader, lambda status: status.state in states, max_parallel)


def _retry(
    reader: SweepReader, is_wanted: Callable[[RunStatus], bool], max_parallel: int | None
) -> list[str]:
    session, sweep_id = reader.session, reader.sweep.id
    locks = GroupLocks(sweep_id)

    def hold(status: RunStatus) -> str | None:
        with suppress(submission.AlreadyResumedError):
            return chains.hold_again(session, submission.prepare_again(session, status), sweep_id).id
        return None

    with locks.dispatching():
        with locks.turn():
            statuses = reader.status(control.supervise).runs
            workers.clear_away(reader, statuses)
            runs = zip(reader.readers, statuses, strict=True)
            ended = {run: status for run, status in runs if is_wanted(status)}
            if ended:  # all follow the same runs
                chains.refuse_if_earlier_failed(session, reader.readers[0].run)
                if edited := edited_since(session.storage, next(iter(ended)).run):
                    session.notify(
                        f"The runs go on with their old code, without your changes to {some(edited)}. "
                        "For today's code, repeat the sweep's command, or resume a run with --code."
                    )
            map_in_threads(control.stop_scheduler_job, list(ended), PARALLEL_RUNS)
            held = [run_id for run_id in map_in_threads(hold, list(ended.values()), PARALLEL_RUNS) if run_id]
            if ended and not held:
                raise submission.AlreadyResumedError(next(iter(ended.values())).id)
            limit, retries = max_parallel or reader.sweep.max_parallel, reader.sweep.retries + 1
            save_sweep(session, dataclasses.replace(reader.sweep, max_parallel=limit, retries=retries))
        dispatcher.dispatch(session, sweep_id, take_over=True)
    return held


def check_max_parallel(max_parallel: int | None) -> None:
    """Refuse a limit under which nothing could run."""
    if max_parallel is not None and max_parallel < 1:
        raise UsageError("--max-parallel must be at least 1.")


def _ensure_dispatchers(reader: SweepReader, status: SweepStatus) -> None:
    """One held run speaks for all that are held, and one that its scheduler keeps waiting for all of those."""
    runs = zip(reader.readers, status.runs, strict=True)
    for waiting in {bool(run.hold): one for one, run in runs if run.hold or run.awaited}.values():
        dispatcher.ensure_dispatcher(waiting)

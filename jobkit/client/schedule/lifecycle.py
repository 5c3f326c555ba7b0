"""One run's life as the user steers it: previewing, starting, watching and resuming it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from jobkit import system
from jobkit.backends.base import Request
from jobkit.client.config.session import Session
from jobkit.client.runs.holds import GroupLocks, Hold, hold_url
from jobkit.client.runs.needs import has_ended, read_records
from jobkit.client.runs.reader import LIVE_POLL_SECONDS, RunReader
from jobkit.client.runs.state import RunStatus
from jobkit.client.schedule import chains, control, dispatcher
from jobkit.client.submit import run_lock, submission
from jobkit.client.submit.code_changes import edited_since
from jobkit.client.submit.inputs import OnProgress
from jobkit.client.submit.tickets import Reservation
from jobkit.compat.channels import input_values
from jobkit.errors import StorageError, UsageError
from jobkit.model import launchers
from jobkit.model.command import rank_command, resume_values, run_values
from jobkit.model.run import Run
from jobkit.model.states import RunState
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.units import some


@dataclass(frozen=True)
class Preview:
    """What a submission would do."""

    run: Run
    command: list[str]  # rank 0's
    request: Request


def start(session: Session, order: submission.Order, on_progress: OnProgress | None = None) -> Run:
    """Submit a job: at once, or when the runs that it follows have succeeded."""
    with Reservation(session) as reservation:
        run = submission.prepare(session, order, reservation, on_progress)
        return chains.start_follower(session, run) if run.after else submission.start(session, run)


def preview(session: Session, order: submission.Order) -> Preview:
    """Work out what `start` would do, and write nothing here or in the bucket."""
    run = submission.prepare(session, order, None)
    if run.after:
        run = chains.preview_follower(session, run)
    inputs = {
        name: item.source if item.mode != "copy" else f"<inputs.{name}>"
        for name, item in run.job.inputs.items()
    }
    folders = {"code": "<code>", "output": "<output>", **resume_values(None, 0)}
    values = {**run_values(run, 1, 0, 0), **input_values(run.job, inputs, frozenset()), **folders}
    values |= {"master_addr": "<master_addr>", "master_port": "<master_port>"}
    command = rank_command(run, values)
    if run.job.launchers:
        shape = launchers.topology_variables(run.job, 0, values["master_addr"], values["master_port"])
        command, _ = launchers.complete(command, shape)
    return Preview(run, command, session.backend(run.backend).render(run))


def watch(
    reader: RunReader, timeout: float | None, slowest: float = LIVE_POLL_SECONDS
) -> Iterator[RunStatus]:
    """Yield the run's state until it ends. While it is queued, see to it that something will submit it."""
    dispatcher.ensure_dispatcher(reader)
    checked = time.monotonic()
    for status in control.poll(reader, timeout, slowest=slowest):
        yield status
        if status.state is RunState.QUEUED and time.monotonic() - checked > dispatcher.CHECK_SECONDS:
            with suppress(StorageError):
                dispatcher.ensure_dispatcher(reader)
            checked = time.monotonic()


def resume(
    reader: RunReader,
    checkpoint: str | None,
    refresh_inputs: bool = False,
    sets: Sequence[str] = (),
    code: Path | None = None,
) -> None:
    """Submit an ended run again, or take over one that has yet to reach its scheduler."""
    session, status = reader.session, control.supervise(reader)
    as_it_is = checkpoint is None and not refresh_inputs and not sets and not code
    if status.is_due and as_it_is:
        _finish_hand_over(reader)
        return
    if status.hold and as_it_is:
        dispatcher.pick_up(session, status.hold)
        return
    if not status.done:
        raise UsageError(
            f"Run {status.id} is {status.state}: only a run that has ended can be resumed. "
            f"To train anew: jobkit rerun {status.id}"
        )
    store = CheckpointStore(session.storage, status.run)
    chosen = None if checkpoint is None else store.choose(checkpoint)[0].id
    again = submission.prepare_again(session, status, chosen, refresh_inputs, sets, code)
    with Reservation(session) as reservation:
        if code:
            again = submission.with_new_code(session, again, code, reservation)
        if status.state is RunState.SUCCEEDED:
            _require_more_to_do(session, again)
        if not code:
            _warn_of_old_code(session, again)
        control.stop_scheduler_job(reader)
        reader.run = (chains.resume_follower if again.after else submission.start_again)(session, again)
    session.bookmark(again.id)
    reader.expire_answer()


def code_flag(run: Run) -> str:
    """The --code that resumes a run with today's code. Its folder is spelled out if this machine has it."""
    folder, here = Path(run.code_folder), Path.cwd()
    if not (run.code_folder and os.path.isdir(folder)):
        return "--code FOLDER"
    shown = folder.relative_to(here) if folder.is_relative_to(here) else folder
    return f"--code {system.quote(shown.as_posix())}"


def _warn_of_old_code(session: Session, run: Run) -> None:
    if edited := edited_since(session.storage, run):
        session.notify(
            f"The run goes on with its old code, without your changes to {some(edited)}. "
            f"For today's code, let it end or cancel it, and run: jobkit resume {run.id} {code_flag(run)}"
        )


def _require_more_to_do(session: Session, again: Run) -> None:
    """A run that has succeeded goes on only with other settings, and not under the feet of a run that needs it."""
    if not again.submission.changes:
        raise UsageError(
            f"Run {again.id} has succeeded, so it can be resumed only with a change, such as --set epochs=20. "
            f"To train anew: jobkit rerun {again.id}"
        )
    for follower, _ in read_records(session).needing({again.id}):
        if follower.id != again.id and not has_ended(session, follower):
            raise UsageError(
                f"Run {follower.id} has not ended, and needs {again.id} as it is. "
                f"Wait for it, or run: jobkit cancel {follower.id}"
            )


def _finish_hand_over(reader: RunReader) -> None:
    """Submit a run whose submitter has died. One on another machine may still be at work, and is given time."""
    session, run_id = reader.session, reader.run.id
    watched_since: dict[Hold, float] = {}  # our own watch, in case our clock is behind the store's
    with ExitStack() as locks:
        while True:
            with run_lock.locked(session.storage, reader.run):
                status = reader.status()
                hold = status.hold
                if not status.is_due or (hold and hold.is_here and not hold.is_abandoned):
                    raise submission.AlreadyResumedError(run_id)
                age = session.storage.age(hold_url(status.run)) or 0.0
                age = max(age, time.monotonic() - watched_since.get(hold, math.inf)) if hold else age
                if not hold or hold.is_here or age > run_lock.LEASE_SECONDS:
                    locks.enter_context(GroupLocks(run_id).dispatching())
                    submission.write_hold(session.storage, status.run, run_id)
                    break
            if hold not in watched_since:
                session.notify(
                    f"{hold.host} is submitting the run. If it does not finish soon, this machine will."
                )
                watched_since[hold] = time.monotonic()
            time.sleep(1.0)
        dispatcher.dispatch(session, run_id)
    reader.status()

"""Starts followers, the runs that wait for others. A command that is repeated makes no second one."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Sequence

from jobkit.client.config.session import Session
from jobkit.client.runs.holds import GroupLocks
from jobkit.client.runs.reader import RunReader, read_earlier
from jobkit.client.schedule import control
from jobkit.client.schedule.dispatcher import dispatch, pick_up, with_dependencies
from jobkit.client.submit import submission
from jobkit.client.submit.code_changes import compare_code
from jobkit.client.submit.run_inputs import data_fingerprint
from jobkit.errors import UsageError
from jobkit.model import records
from jobkit.model.run import Run
from jobkit.model.states import RunState
from jobkit.runstore.history import read_record


@dataclasses.dataclass(frozen=True)
class Claim:
    """The run or sweep that a command made. It is stored under a digest of what the command asks for."""

    id: str
    code: str
    data: str = ""  # a fingerprint of the inputs
    created: float = 0.0  # of a sweep, so that a repeated command makes the same entries in the index


def start_follower(session: Session, run: Run) -> Run:
    """Record and hold a prepared run, unless the same command has made one that is still good."""
    session.backend(run.backend).render(run)  # a wrong option must not wait for hours to be found
    claim = claim_url(session, [run])
    claimed = read_record(session.storage, Claim, claim)
    twin = session.load(claimed.id) if claimed else None
    data = data_fingerprint(session, [run])
    if twin and twin.code != run.code:
        is_done = RunReader(session, twin).outline().done
        session.notify(other_code_notice(session, run, Claim(twin.id, twin.code), is_done))
    elif twin:
        status = control.supervise(RunReader(session, twin))
        if not status.done:
            session.notify(f"This job is already submitted, as {twin.id}. No second run is made.")
            if status.hold:
                pick_up(session, status.hold)
            return status.run
        # A rerun asks for one more.
        if (
            status.state is RunState.SUCCEEDED
            and "rerun_of" not in run.labels
            and claimed
            and claimed.data == data
        ):
            session.notify(f"This job has already run. To run it once more: jobkit rerun {twin.id}")
            return status.run
    run = clamp_created_time(session, run)
    session.storage.write_bytes(claim, records.dump(Claim(run.id, run.code, data)))
    with GroupLocks(run.id).dispatching():
        submission.write_hold(session.storage, run, run.id)
        session.add(run)
        dispatch(session, run.id)
    return _announce(session, run)


def preview_follower(session: Session, run: Run) -> Run:
    """The run with the dependencies that its scheduler would be given."""
    awaited = [other.run for other in read_earlier(session, run) if not other.state.is_good]
    dependent = with_dependencies(session, run, awaited)
    if dependent is None:
        session.notify(f"This machine would submit the run after {', '.join(other.id for other in awaited)}.")
    return dependent or run


def resume_follower(session: Session, again: Run) -> Run:
    """Hold an ended follower's new submission, until the runs that it follows have succeeded."""
    refuse_if_earlier_failed(session, again)
    with GroupLocks(again.id).dispatching():
        run = hold_again(session, again, again.id)
        dispatch(session, run.id)
    return _announce(session, run)


def hold_again(session: Session, again: Run, group: str) -> Run:
    """Record an ended run's new submission, which waits for its turn as the first did."""
    run = clamp_created_time(session, again)
    submission.record_again(session, run, group)
    return run


def refuse_if_earlier_failed(session: Session, run: Run) -> None:
    """Raise UsageError if the run would wait for one that has failed or been cancelled."""
    for earlier in read_earlier(session, run):
        if earlier.done and not earlier.state.is_good:
            raise UsageError(f"Run {run.id} follows {earlier.id}. First run: jobkit resume {earlier.id}")


def clamp_created_time(session: Session, run: Run) -> Run:
    """Date the run's submission no earlier than those of the runs that it follows.

    A follower gives up on a run that was resumed after it was submitted, and two machines' clocks may disagree.
    """
    times = [earlier.submission.created for earlier in map(session.load, run.after) if earlier]
    return submission.with_submission(run, created=max([run.submission.created, *times]))


def claim_url(session: Session, runs: Sequence[Run]) -> str:
    """Where the claim of the command that asks for these runs is stored.

    The code is left out of the digest, so that a command repeated after an edit can name the earlier one.
    """
    wishes = [
        [{**dataclasses.asdict(run.job), "written": None}, run.backend, sorted(run.after), run.labels]
        for run in runs
    ]
    digest = hashlib.sha256(json.dumps(wishes, sort_keys=True).encode()).hexdigest()
    return f"{session.bucket}/claims/{digest[:32]}.json"


def other_code_notice(session: Session, run: Run, twin: Claim, is_done: bool) -> str:
    """Tell the user why a command that was given before starts anew."""
    news = f"The code has changed since the same command made {twin.id}, so this starts anew."
    differences = compare_code(session.storage, run, twin.code).text
    return f"{news if is_done else outdated_notice(twin.id, 'code')}\nWhat differs: {differences}."


def outdated_notice(twin_id: str, changed: str) -> str:
    """What to tell the user when the same command has left a run or sweep going with older code or data."""
    return (
        f"The same command made {twin_id}, which has not ended, but the {changed} has changed since. "
        f"If this replaces it, run: jobkit cancel {twin_id}"
    )


def _announce(session: Session, run: Run) -> Run:
    status = control.supervise(RunReader(session, run))
    if status.done and status.message:
        session.notify(status.message)
    elif status.run.submission.waits_for:
        session.notify("The scheduler holds the run until its turn; this machine may be switched off.")
    return status.run

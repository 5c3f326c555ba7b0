"""A new run from an old one's recorded code and settings, with word of the inputs that have changed."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from typing import Any

from jobkit.client.config.session import Session
from jobkit.client.jobfile import override_job
from jobkit.client.runs.reader import read_earlier
from jobkit.client.submit.inputs import prepare_inputs
from jobkit.client.submit.submission import JobFlags, Order, find_earlier
from jobkit.errors import JobkitError, NotFoundError, UsageError
from jobkit.model.resolved_job import Input
from jobkit.model.run import Run
from jobkit.runstore.checkpoints import CheckpointStore, split_run_url
from jobkit.runstore.history import History
from jobkit.staging.listing import require_source, survey
from jobkit.staging.options import SyncOptions
from jobkit.units import count, format_size


def order_rerun(session: Session, run: Run, flags: JobFlags) -> Order:
    """Make the order that repeats `run` with these changes, and tell the user which inputs have changed."""
    job = override_job(
        run.job, sets=flags.sets, inputs=flags.inputs, nodes=flags.nodes, devices=flags.devices
    )
    if job.packages != run.job.packages:
        raise UsageError(
            "The wheels of 'packages' are part of the recorded code. Submit the job again to change them."
        )
    for url in [run.paths.code(run.code), *([run.paths.packages(run.packages)] if run.packages else [])]:
        if not session.storage.stat(url):
            raise NotFoundError(
                f"The code of run {run.id} is no longer at {url}. Submit the job again from its folder."
            )
    staged = _staged_inputs(session, run)
    for name, item in job.inputs.items():
        if item == run.job.inputs.get(name):
            _require(session, name, item)
            if change := _describe_change(session, run, name, staged.get(name, {})):
                session.notify(f"Input '{name}' {change}")
    after = find_earlier(session, flags.after) or [
        earlier.id for earlier in read_earlier(session, run) if not earlier.state.is_good
    ]
    return Order(job, None, flags.backend or run.backend, after, run, {"rerun_of": run.id})


def _staged_inputs(session: Session, run: Run) -> dict[str, dict[str, Any]]:
    """What node 0 last saw of each input."""
    history = History(session.storage, run)
    statuses = filter(None, (history.status(attempt, 0) for attempt in history.attempts()))
    return {name: facts for status in statuses for name, facts in status.inputs.items()}


def _require(session: Session, name: str, item: Input) -> None:
    if item.mode == "in-place" or item.source.startswith(("run://", "sample://", "hf://")):
        return
    try:
        require_source(session.storage, item.source)
    except UsageError as error:
        raise UsageError(
            f"Input '{name}' is gone: {error} Give another with --input {name}=SOURCE."
        ) from error


def _describe_change(session: Session, run: Run, name: str, staged: dict[str, Any]) -> str | None:
    item = run.job.inputs[name]
    original = run.job.written.sources.get(name, item.source) if run.job.written else item.source
    if original != item.source and not original.startswith("run://"):
        return _original_change(session, run, name, original)
    if not staged and not History(session.storage, run).attempts():
        return None  # it never read anything
    if item.source.startswith("run://") and staged:
        return _checkpoint_change(session, run, name, staged["source"])
    if "fingerprint" not in staged or staged["source"] != item.source:
        return f"may have changed: run {run.id} recorded no listing of {item.source}."
    options = SyncOptions(
        extract=item.extract, encoding=item.encoding, include=item.include, exclude=item.exclude
    )
    now = survey(session.storage, item.source, options)
    if now.fingerprint == staged["fingerprint"]:
        return None
    then = "" if item.extract else f", and held {_amount(staged['files'], staged['bytes'])}"
    return (
        f"has changed since run {run.id}: {item.source} holds {_amount(now.files, now.bytes)}{then}. "
        "The new run gets it as it is now."
    )


def _original_change(session: Session, run: Run, name: str, original: str) -> str | None:
    """The run read a copy in the bucket, which is named by its content."""
    if original.startswith(("sample://", "hf://")):
        return None
    stored = run.job.inputs[name]
    alone = dataclasses.replace(run.job, inputs={name: dataclasses.replace(stored, source=original)})
    try:
        now = prepare_inputs(
            alone, session.bucket, session.storage, nodes_see_local_files=False, dry_run=True
        )
    except UsageError:
        return f"is no longer at {original}. The new run gets the copy that run {run.id} read."
    if now.inputs[name].source == stored.source:
        return None
    return (
        f"has changed since run {run.id}, at {original}. The new run gets the copy that the old one read; "
        f"for today's, add --input {name}={original}"
    )


def _checkpoint_change(session: Session, run: Run, name: str, used: str) -> str | None:
    source = run.job.inputs[name].source
    run_id, selector = split_run_url(source)
    with suppress(JobkitError):  # the submission says what is wrong with it
        owner = session.load(run_id)
        now = owner and CheckpointStore(session.storage, owner).choose(selector)[0]
        if now and now.id != split_run_url(used)[1]:
            return f"has changed since run {run.id}: {source} is now '{now.name}'. That run read {used}."
    return None


def _amount(files: int, size: int) -> str:
    return f"{count(files, 'file')} ({format_size(size)})"

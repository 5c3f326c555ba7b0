"""Shows a run as it happens (its phase, transfers, notices and log), or a sweep's runs as they change."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

import jobkit
from jobkit.cli.output import INTERRUPTED, exit_unless, print_json, say, warn
from jobkit.cli.progress import ProgressDisplay
from jobkit.cli.views import (
    coloured,
    describe_missing_metric,
    describe_size,
    labelled,
    leading_metrics,
    show_status,
)
from jobkit.errors import StorageError
from jobkit.model.states import RunState
from jobkit.units import count, format_size

if TYPE_CHECKING:
    from jobkit.api.run_handle import RunHandle
    from jobkit.api.sweep_handle import SweepHandle
    from jobkit.client.runs.logs import LogChunk
    from jobkit.client.runs.state import RunStatus
    from jobkit.client.runs.sweeps import SweepStatus

_MOST_RANKS_SHOWN = 8
_UNFINISHED_SECONDS = 5.0


def follow_or_detach(handle: RunHandle | SweepHandle, detach: bool, as_json: bool) -> None:
    """Follow a run or a sweep that was just submitted until it ends, or only print its id."""
    kind, look = ("run", "logs -f") if isinstance(handle, jobkit.RunHandle) else ("sweep", "status")
    if detach:
        say(f"Submitted {handle.id} ({_backend(handle)}).")
    if detach and as_json:
        print_json(handle.status().to_json())
        return
    if detach:
        click.echo(handle.id)
        say(f"Follow it with: jobkit {look} {handle.id}")
        return
    try:
        status = _follow_run(handle) if isinstance(handle, jobkit.RunHandle) else _follow_sweep(handle)
    except KeyboardInterrupt:
        say(
            f"\nYou have stopped following, and the {kind} goes on.\n"
            f"  jobkit {look} {handle.id}\n  jobkit cancel {handle.id}"
        )
        if as_json:
            print_json(handle.status().to_json())
        raise click.exceptions.Exit(INTERRUPTED) from None
    show_status(status, as_json)
    exit_unless(status.state.is_good)


def _backend(handle: RunHandle | SweepHandle) -> str:
    return (handle if isinstance(handle, jobkit.RunHandle) else handle.runs[0]).run.backend


def _follow_run(run: RunHandle) -> RunStatus:
    with ProgressDisplay() as display:
        display.line(f"Submitted {run.id} ({run.run.backend}). Ctrl-C stops following; the run goes on.")
        view = _LiveView(run, display)
        for status in run.watch():
            view.show(status)
    return status


def _follow_sweep(sweep: SweepHandle) -> SweepStatus:
    size = describe_size(len(sweep.runs), sweep.sweep.max_parallel)
    say(f"Submitted {sweep.id} ({size}, {_backend(sweep)}). Ctrl-C stops following; the sweep goes on.")
    said: dict[str, str] = {}
    told_queued = told_missing = False
    checked = None
    for status in sweep.watch():
        ended = sum(run.done for run in status.runs)
        for run, point in zip(status.runs, status.sweep.points, strict=True):
            # Runs that had ended before, and those that wait for their turn, are no news.
            known = said.setdefault(run.id, run.state if run.done else "")
            is_silent = not run.message or (run.run.submission.worker and not run.has_started and told_queued)
            if run.hold or known == run.state or (run.state is RunState.QUEUED and is_silent):
                continue
            said[run.id] = run.state
            told_queued |= run.state is RunState.QUEUED
            news = leading_metrics(run) if run.state is RunState.SUCCEEDED else run.message
            settings = " ".join(f"{key}={value}" for key, value in point.items())
            line = f"[{ended}/{len(status.runs)}] {run.id} ({settings}) {coloured(run.state)}"
            say(f"{line}: {news}" if news else line)
        signs = ended, {name for run in status.runs for name in run.metrics}
        if signs != checked and not (told_missing or status.done):  # a check may read event files
            checked = signs
            if missing := describe_missing_metric(status):
                warn(missing)
                told_missing = True
    return status


class LogPrinter:
    """Prints logs on stdout so that each line is one line, however slowly it is written."""

    def __init__(self, label: bool) -> None:
        self.attempt: int | None = None  # of the last text
        self._label = label
        self._begun = ""
        self._remarks = _UnfinishedLines(label, say)

    def lines(self, chunk: LogChunk) -> None:
        """Print whole lines, of which the first may have been begun."""
        self._enter(chunk.attempt)
        self._remarks.forget(chunk)
        click.echo(labelled(chunk, self._label).removeprefix(self._begun))
        self._begun = ""

    def unfinished(self, chunk: LogChunk) -> None:
        """Begin a line. Where another process's line could cut into it, it is only remarked on."""
        self._enter(chunk.attempt)
        if self._label:
            self._remarks.note(chunk)
        else:
            click.echo(chunk.text.removeprefix(self._begun), nl=False)
            self._begun = chunk.text

    def _enter(self, attempt: int) -> None:
        if attempt != (self.attempt or 1):
            say(click.style(f"» Attempt {attempt}", fg="cyan"))
        self.attempt = attempt


class _UnfinishedLines:
    """Remarks on each line that stays unfinished, such as a prompt, and again as it grows."""

    def __init__(self, label: bool, remark: Callable[[str], None]) -> None:
        self._label = label
        self._remark = remark
        self._said: dict[str, tuple[float, str]] = {}

    def note(self, chunk: LogChunk) -> None:
        since, said = self._said.setdefault(chunk.source, (time.monotonic(), ""))
        if chunk.text != said and time.monotonic() - since > _UNFINISHED_SECONDS:
            self._said[chunk.source] = time.monotonic(), chunk.text
            self._remark(click.style("» Unfinished line: ", fg="cyan") + labelled(chunk, self._label))

    def forget(self, chunk: LogChunk) -> None:
        self._said.pop(chunk.source, None)


class _LiveView:
    """Prints what is new in each status of a run."""

    def __init__(self, run: RunHandle, display: ProgressDisplay) -> None:
        from jobkit.client.runs.logs import LogReader

        self._display = display
        self._world_size = run.run.job.world_size
        ranks = range(self._world_size if self._world_size <= _MOST_RANKS_SHOWN else 1)
        self._logs = LogReader(run.session.storage, run.run, ranks, run.run.submission.first_attempt)
        self._unfinished = _UnfinishedLines(self._world_size > 1, display.line)
        self._said: set[tuple[int, str]] = set()
        self._bars: set[str] = set()

    def show(self, status: RunStatus) -> None:
        self._show_transfers(status)
        phases = [phase.name for phase in status.nodes[0].phases] if status.nodes else []
        attempt = f" (attempt {status.attempt})" if status.attempt > 1 else ""
        if phases:
            self._once(status, f"Staging{attempt}")
        for name, facts in status.nodes[0].inputs.items() if status.nodes else ():
            self._once(status, _describe_input(name, facts))
        if "running" in phases:
            self._once(status, f"Running{attempt}")
            if status.resumed_from:  # known only once the script has read it
                self._once(status, f"Resumed from {status.resumed_from}")
        # Not before "Running", unless the status that would say so is not coming.
        if (
            "running" in phases
            or status.state not in (RunState.STAGING, RunState.RUNNING)
            or status.attempt > 1
        ):
            with suppress(StorageError):  # the next look catches up
                for chunk in self._logs.read_new(status):
                    self._unfinished.forget(chunk)
                    self._display.line(labelled(chunk, self._world_size > 1))
            for chunk in self._logs.unfinished():
                self._unfinished.note(chunk)
        for notice in (notice for node in status.nodes for notice in node.notices):
            self._once(status, notice)
        if status.hold and not status.awaited:
            return  # it is being submitted
        if status.state is RunState.QUEUED and (status.message or status.run.backend != "local"):
            self._once(status, f"Queued. {status.message}".strip())

    def _show_transfers(self, status: RunStatus) -> None:
        from jobkit.model import records
        from jobkit.storage.progress import Progress

        bars = set()
        for node in status.nodes[:_MOST_RANKS_SHOWN]:
            if node.progress and not status.done:
                progress = records.from_dict(Progress, node.progress)
                progress.label += f" (node {node.node})" if len(status.nodes) > 1 else ""
                self._display.update(progress)
                bars.add(progress.label)
        for label in self._bars - bars:
            self._display.finish(label)
        self._bars = bars

    def _once(self, status: RunStatus, text: str) -> None:
        if (status.attempt, text) not in self._said:
            self._said.add((status.attempt, text))
            self._display.line(click.style(f"» {text}", fg="cyan"))


def _describe_input(name: str, facts: dict[str, int]) -> str:
    origin = f"{facts['copied_files']:,} copied" if facts["copied_files"] else "already in the cache"
    return f"Input {name}: {count(facts['files'], 'file')}, {format_size(facts['bytes'])}, {origin}"

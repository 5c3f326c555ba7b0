"""The commands that follow and stop runs: list, status, logs, wait, why, stacks and cancel."""

from __future__ import annotations

from dataclasses import asdict, astuple
from typing import TYPE_CHECKING, Any

import click

import jobkit
from jobkit.cli import options
from jobkit.cli.follow import LogPrinter
from jobkit.cli.options import Count, Duration
from jobkit.cli.output import exit_unless, print_json, print_table, say
from jobkit.cli.views import (
    format_age,
    headline,
    leading_metrics,
    show_last_lines,
    show_stacks,
    show_status,
)
from jobkit.errors import WaitTimeoutError
from jobkit.model.stacks import summarize
from jobkit.model.states import RunState
from jobkit.units import format_duration

if TYPE_CHECKING:
    from jobkit.client.runs.state import RunStatus
    from jobkit.client.runs.time_spent import Account, TimeSpent
    from jobkit.client.runs.timeline import AttemptStory

_LONGEST_REASON = 70


@click.command("list")
@click.option("--limit", "-n", type=Count(), default=20, help="How many runs. Default: 20.")
@click.option("--all", "everything", is_flag=True, help="Every run.")
@click.option(
    "--state",
    "states",
    type=click.Choice([state.value for state in RunState]),
    multiple=True,
    help="Only runs in this state. May be repeated.",
)
@click.option(
    "--name", metavar="TEXT", help="Only runs whose name or id holds this, or fits a pattern with *."
)
@click.option(
    "--param", "params", multiple=True, metavar="KEY=VALUE", help="Only runs with this. May be repeated."
)
@click.option("--user", metavar="NAME", help="Only this user's runs. `me` means yours.")
@click.option(
    "--newer-than",
    type=Duration(unit=options.DAY),
    help="Only runs submitted within 12h, 7d or so many days.",
)
@click.option(
    "--older-than", type=Duration(unit=options.DAY), help="Only runs submitted longer ago than this."
)
@click.option("--ids", is_flag=True, help="Print only the ids, for another command.")
@options.location
@options.as_json
def list_runs(
    limit: int,
    everything: bool,
    states: tuple[str, ...],
    user: str | None,
    ids: bool,
    bucket: str | None,
    profile: str | None,
    as_json: bool,
    **conditions: Any,
) -> None:
    """List the runs in the bucket, newest first."""
    from jobkit.api.functions import read_newest
    from jobkit.client.config.session import Session
    from jobkit.client.runs.filters import RunFilter
    from jobkit.client.runs.reader import RunReader
    from jobkit.client.submit.origin import current_user

    session = Session(bucket, profile, say)
    wanted = RunFilter(user=current_user() if user == "me" else user, **conditions)
    look = RunReader.summary if as_json else RunReader.outline
    runs = read_newest(session, None if everything else limit, states, wanted, look)
    if as_json:
        print_json([status.to_json() for status in runs])
    elif runs and ids:
        click.echo("\n".join(status.id for status in runs))
    elif runs:
        rows = (
            [s.id, s.state, str(s.attempt), s.run.backend, format_age(s.run.created), _summary(s)]
            for s in runs
        )
        print_table(["run", "state", "attempt", "backend", "submitted", "metrics or reason"], rows)
    else:
        where = session.bucket.removeprefix("file://")
        say(
            f"No run in {where} {'is in that state' if wanted == RunFilter() else 'meets these conditions'}."
            if states or wanted != RunFilter()
            else f"There are no runs in {where} yet. Try: jobkit submit resnet-lincls"
        )


def _summary(status: RunStatus) -> str:
    if status.state is RunState.FAILED or (status.message and not status.done):
        reason = status.message
        return reason if len(reason) <= _LONGEST_REASON else f"{reason[: _LONGEST_REASON - 3]}..."
    return leading_metrics(status)


@click.command("status")
@options.run_argument
@options.location
@options.as_json
def status(run: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Show a run's state, metrics and checkpoint, or a sweep's runs.

    RUN, here and elsewhere, is a run's id, a unique beginning of one, its URL, or `last`: the run or sweep that
    this machine submitted or resumed last. The exit code is 0 whatever the state; `jobkit wait` gives the run's.
    """
    show_status(_find(run, bucket, profile).status(), as_json)


@click.command("logs")
@options.run_argument
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option("--rank", "ranks", type=Count(0), multiple=True, help="Only this rank. May be repeated.")
@click.option("--attempt", type=Count(), help="Only this attempt.")
@click.option("--tail", type=Count(0), help="Only each rank's last N lines of the last attempt.")
@click.option(
    "--platform", is_flag=True, help="The scheduler's own log, for failures before the ranks start."
)
@options.location
def logs(
    run: str,
    follow: bool,
    ranks: tuple[int, ...],
    attempt: int | None,
    tail: int | None,
    platform: bool,
    bucket: str | None,
    profile: str | None,
) -> None:
    """Print what a run's ranks printed."""
    if platform and (follow or ranks or attempt or tail is not None):
        raise click.UsageError(
            "--follow, --rank, --attempt and --tail are for the ranks' logs, not for --platform."
        )
    handle = jobkit.get_run(run, bucket=bucket, profile=profile, on_notice=say)
    if platform:
        click.echo(handle.platform_log().rstrip("\n"))
        return
    printer = LogPrinter(label=len(ranks) != 1 and handle.run.job.world_size > 1)
    chunks = handle.logs(
        ranks=ranks, attempt=attempt, tail=tail, follow=follow, on_unfinished=printer.unfinished
    )
    for chunk in chunks:
        printer.lines(chunk)
    if printer.attempt is None and tail != 0:
        say(f"The ranks have printed nothing. For the scheduler's log: jobkit logs --platform {handle.id}")


@click.command("wait")
@options.run_argument
@click.option(
    "--timeout",
    type=Duration(unit=1),
    help="Give up after 90s, 2h or so many seconds, and exit 1. The run goes on.",
)
@options.location
@options.as_json
def wait(run: str, timeout: float | None, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Wait for a run or a sweep to end. Exit 0 only if it succeeded.

    On a machine that was restarted while it held runs back (--after), this also picks them up.
    """
    handle = _find(run, bucket, profile)
    try:
        status = handle.wait(timeout)
    except WaitTimeoutError as error:
        say(str(error))
        status = handle.status()
    show_status(status, as_json)
    exit_unless(status.state.is_good)


@click.command("why")
@options.run_argument
@options.location
@options.as_json
def why(run: str, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Explain a run: its first failure, its attempts, its time.

    Shows the first failure with its last lines or stacks, how each attempt ended and where it resumed, and where the
    time went: the queue, staging, start-up, training that counted, training that was redone, and waiting.
    """
    from jobkit.client.runs.time_spent import account_for
    from jobkit.client.runs.timeline import PHASES, read_timeline

    handle = jobkit.get_run(run, bucket=bucket, profile=profile, on_notice=say)
    status = handle.status()
    stories = read_timeline(handle.session.storage, status)
    failed = [story for story in stories if story.cause and story.cause.kind.state is RunState.FAILED]
    totals = {phase: sum(story.seconds[phase] for story in stories) for phase in PHASES}
    account = account_for(status, stories, handle.metrics(), handle.checkpoints())
    if as_json:
        attempts = [
            {**asdict(story), "seconds": story.seconds, "time": spent.to_json()}
            for story, spent in zip(stories, account.attempts, strict=True)
        ]
        first = failed[0].cause if failed else None
        story_fields = {"first_failure": first and asdict(first), "attempts": attempts, "seconds": totals}
        print_json({**status.to_json(), **story_fields, "time": account.run.to_json()})
        return
    click.echo(f"{headline(status)} {status.message}".rstrip())
    # The first failure started the trouble; the last one ended the run.
    for story in failed[:1] + (failed[1:][-1:] if status.state is RunState.FAILED else []):
        assert story.cause
        click.echo(
            f"\n{'First' if story is failed[0] else 'Last'} failure, in attempt {story.attempt}: {story.cause.message}"
        )
        show_last_lines(story.cause)
        show_stacks(story.cause.stacks)
    if not stories:
        say(f"No attempt has begun. For the scheduler's log: jobkit logs --platform {status.id}")
        return
    click.echo()
    _show_attempts(stories, account)


def _show_attempts(stories: list[AttemptStory], account: Account) -> None:
    def durations(spent: TimeSpent) -> list[str]:
        return [format_duration(seconds) if seconds else "-" for seconds in (*astuple(spent), spent.total)]

    rows = [
        [str(s.attempt), s.resumed_from or "-", *durations(spent), s.cause.message if s.cause else s.outcome]
        for s, spent in zip(stories, account.attempts, strict=True)
    ]
    total = [] if account.attempts == [account.run] else [["total", "", *durations(account.run), ""]]
    parts = ["queue", "staging", "start-up", "training", "redone", "waiting", "all"]
    print_table(["attempt", "resumed from", *parts, "end"], rows + total)
    attempts_of: dict[str, list[str]] = {}
    for story in stories:
        for notice in story.notices:
            attempts_of.setdefault(notice, []).append(str(story.attempt))
    for notice, attempts in attempts_of.items():
        click.echo(f"Attempt{'s' if attempts[1:] else ''} {', '.join(attempts)}: {notice}")


@click.command("stacks")
@options.run_argument
@click.option(
    "--timeout", type=Duration(unit=1), default="60", help="Wait this long for the answer. Default: 60s."
)
@options.location
@options.as_json
def stacks(run: str, timeout: float, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Show where every rank of a running job is now.

    Ranks with equal Python stacks are grouped, and the odd one out comes first. The job goes on.
    """
    report = jobkit.get_run(run, bucket=bucket, profile=profile, on_notice=say).stacks(timeout)
    summary = summarize(report.stacks)
    if as_json:
        stacks = [asdict(stack) for stack in report.stacks]
        print_json(
            {"summary": summary, "time": report.time, "stacks": stacks, "silent_nodes": report.silent_nodes}
        )
        return
    click.echo(summary)
    show_stacks(report.stacks)
    for node in report.silent_nodes:
        click.echo(f"Node {node} did not answer.")
    say(f"Taken {format_age(report.time)}.")


@click.command("cancel")
@options.run_argument
@click.option("--no-wait", is_flag=True, help="Return as soon as the request is stored.")
@options.location
@options.as_json
def cancel(run: str, no_wait: bool, bucket: str | None, profile: str | None, as_json: bool) -> None:
    """Stop a run or a whole sweep, keeping what it saved.

    The script gets SIGTERM and time to save, and its checkpoints are uploaded before the run ends.
    If the bucket refuses or is down, the machine that submitted the run tells the scheduler instead.
    """
    from jobkit.api.functions import cancel_run_or_sweep
    from jobkit.client.config.session import Session

    status = cancel_run_or_sweep(Session(bucket, profile, say), run, wait=not no_wait)
    if status.state is RunState.SUCCEEDED:
        say("It succeeded before it could be cancelled.")
    show_status(status, as_json)


def _find(reference: str, bucket: str | None, profile: str | None) -> jobkit.RunHandle | jobkit.SweepHandle:
    from jobkit.api.functions import find_run_or_sweep
    from jobkit.client.config.session import Session

    return find_run_or_sweep(Session(bucket, profile, say), reference)

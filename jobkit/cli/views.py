"""How a run, a sweep and a comparison are shown to a person."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click

import jobkit
from jobkit.cli.output import print_json, print_table, say, say_next, warn
from jobkit.errors import did_you_mean
from jobkit.model.missing_module import missing_module
from jobkit.model.ranking import is_held_out, likely_metric
from jobkit.model.stacks import RankStack, group_stacks
from jobkit.model.states import FailureKind, RunState
from jobkit.units import count, format_duration, format_size

if TYPE_CHECKING:
    from jobkit.client.runs.comparison import Comparison
    from jobkit.client.runs.logs import LogChunk
    from jobkit.client.runs.state import RunStatus
    from jobkit.client.runs.sweeps import SweepStatus
    from jobkit.model.run import Cause, NodeStatus

_LEADING_METRICS = 3
HOW_TO_LOG_METRICS = (
    "jobkit reads the logs of common frameworks, metrics.csv and TensorBoard's files. "
    "Another script calls jobkit.job.log_metrics, or prints lines that match the job's 'metrics.patterns'."
)
_COLOURS = {
    RunState.SUCCEEDED: "green",
    RunState.FAILED: "red",
    RunState.CANCELLED: "yellow",
    RunState.STOPPED_EARLY: "blue",
}
_SHOWN_LAST_LINES = 12
_SHOWN_STACKS = 8
_MOST_REASONS = 5
_LONGEST_SETTING = 48


def show_status(status: RunStatus | SweepStatus, as_json: bool) -> None:
    """Print the state of a run or a sweep, and the commands that the user may want next."""
    if as_json:
        print_json(status.to_json())
    elif isinstance(status, jobkit.RunStatus):
        _show_run(status)
    else:
        _show_sweep(status)


def _show_run(status: RunStatus) -> None:
    click.echo(headline(status))
    checkpoint, git = status.checkpoint, status.run.git
    facts = {
        "reason" if status.done else "note": status.message,
        "metrics": format_metrics(status.metrics),
        "checkpoint": checkpoint and f"{checkpoint.name} ({format_size(checkpoint.bytes)})",
        "resumed": status.resumed_from and f"from {status.resumed_from}",
        "used": status.held_seconds and str(status.bill),
        "user": status.run.user,
        "commit": git and git.commit[:12] + (", with uncommitted changes" if git.dirty else ""),
        "stored at": status.url.removeprefix("file://"),
    }
    nodes = [(f"node {node.node}", _describe_node(node)) for node in status.live_nodes]
    notices = [("notice", notice) for notice in status.notices if notice not in status.message]
    changes = [
        (
            "changed",
            f"{one.key} from {_setting(one.before)} to {_setting(one.after)}, since attempt {sent.first_attempt}",
        )
        for sent in status.run.submissions
        for one in sent.changes
    ]
    for name, value in [*facts.items(), *changes, *nodes, *_usage_lines(status), *notices]:
        if value:
            click.echo(f"  {name:<11} {value}")
    if status.state is RunState.FAILED and status.cause:
        show_last_lines(status.cause)
    say_next(_next_for_run(status))


def _usage_lines(status: RunStatus) -> list[tuple[str, str]]:
    from jobkit.client.runs.usage import describe_usage

    return [
        (f"node {node.node} use", describe_usage(node.usage, is_over=not status.live_nodes))
        for node in status.nodes
        if node.usage
    ]


def _setting(value: object) -> str:
    if isinstance(value, str) and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", value):  # a commit or a digest
        return value[:12]
    return (
        "nothing" if value is None else ",".join(map(str, value)) if isinstance(value, list) else str(value)
    )


def _describe_node(node: NodeStatus) -> str:
    from jobkit.client.runs.state import UNHEARD_SECONDS, silent_for

    phase = node.phases[-1].name if node.phases else "staging"
    silence = f"silent for {format_duration(silent_for(node))}"
    if time.time() - node.time > UNHEARD_SECONDS:
        return f"{node.host}, {silence}; its agent was last heard {format_age(node.time)}"
    return f"{node.host}, {silence if phase == 'running' else phase}"


def headline(status: RunStatus) -> str:
    """Sum a run up in one line: its id, state, duration and size."""
    state = coloured(status.state)
    details = [f"attempt {status.attempt}"] if status.attempt > 1 else []
    if status.ended or not status.done:
        details.append(format_duration(max(0, (status.ended or time.time()) - status.run.created)))
    job = status.run.job
    size = (
        f", {count(job.world_size, 'rank')} on {count(job.resources.nodes, 'node')}"
        if job.world_size > 1
        else ""
    )
    return f"{click.style(status.id, bold=True)} {state} ({', '.join([*details, status.run.backend])}{size})"


def coloured(state: RunState) -> str:
    """Give a state's name its colour."""
    return click.style(state, fg=_COLOURS.get(state, "cyan"), bold=True)


def show_last_lines(cause: Cause) -> None:
    """Print what the failed rank printed last."""
    if cause.last_lines:
        click.echo("  last lines" + ("" if cause.rank is None else f" of rank {cause.rank}") + ":")
    for line in cause.last_lines[-_SHOWN_LAST_LINES:]:
        click.echo(f"    {line}")


def show_stacks(stacks: Sequence[RankStack]) -> None:
    """Print each distinct stack once, the odd one out first."""
    groups = group_stacks(stacks)
    for group in groups[:_SHOWN_STACKS]:
        click.echo(f"  {group.who}" + (", innermost call first:" if group.frames else ": no stack"))
        for frame in group.frames:
            click.echo(f"    {frame.function} ({frame.file}:{frame.line})")
    if groups[_SHOWN_STACKS:]:
        click.echo(f"  --json has {count(len(groups) - _SHOWN_STACKS, 'more stack')}.")


def format_metrics(metrics: Mapping[str, float | None], most: int | None = None) -> str:
    """Write metrics as name=value, at most `most` of them."""
    shown = [f"{name}={format_number(value)}" for name, value in metrics.items()]
    return " ".join(shown[:most]) + (" ..." if most and shown[most:] else "")


def leading_metrics(status: RunStatus) -> str:
    """Write the few metrics that say most about a run, for one line."""
    from jobkit.client.runs.comparison import by_interest

    names = by_interest(status.metrics, status.run.job.checkpoints.best)
    return format_metrics({name: status.metrics[name] for name in names[:_LEADING_METRICS]})


def format_number(value: float | None) -> str:
    """Write a metric's value in four digits, or in full if it is whole."""
    if value is None:
        return "nan"
    return str(int(value)) if value == int(value) and abs(value) < 1e12 else f"{value:.4g}"


def format_age(when: float) -> str:
    """Say how long ago a moment was."""
    return f"{format_duration(max(0, round(time.time() - when)))} ago".replace(".0s", "s")


def labelled(chunk: LogChunk, label: bool) -> str:
    """Give a chunk's lines without the last line end, each marked with its process if `label`."""
    text = chunk.text.removesuffix("\n")
    prefix = f"[{chunk.source.replace('-', ' ')}] " if label else ""
    return prefix + text.replace("\n", f"\n{prefix}")


def _next_for_run(status: RunStatus) -> list[str]:
    run = status.id
    if not status.done:
        return [f"logs -f {run}", f"cancel {run}"]
    if status.attempt == 0:  # there are no logs or outputs
        platform = [f"logs --platform {run}"] if status.run.submission.handle else []
        return [*(f"status {earlier}" for earlier in status.run.after), *platform, f"resume {run}"]
    if status.cause and missing_module(status.cause):  # a resume would run in the same environment
        return [f"why {run}", f"logs {run}"]
    if status.cause and status.cause.kind is FailureKind.ERROR and status.run.code_folder:
        from jobkit.client.schedule.lifecycle import code_flag

        mended = f"resume {run} {code_flag(status.run)}"
        return [
            f"why {run}",
            f"logs {run}",
            f"{mended}  # once you have mended the code",
            f"{f'resume {run}':<{len(mended)}}  # with the same code",
        ]
    pulls = [f"pull {run} out/", *([f"pull {run}:latest out/"] if status.checkpoint else [])]
    return (
        [*pulls, f"logs {run}", *([f"metrics {run}"] if status.metrics else [])]
        if status.state is RunState.SUCCEEDED
        else [f"why {run}", f"logs {run}", f"resume {run}"]
    )


def _show_sweep(status: SweepStatus) -> None:
    counts = ", ".join(f"{number} {state}" for state, number in status.counts.items())
    counts += f"; {status.bill}" if status.bill.card_hours else ""
    click.echo(f"{click.style(status.id, bold=True)} {coloured(status.state)} ({counts})")
    comparison = status.compare()
    show_comparison(comparison, comparison.metrics[:_LEADING_METRICS])
    failed = [run for run in status.runs if run.state is RunState.FAILED]
    if missing := describe_missing_metric(status):
        warn(missing)
    for run in failed[:_MOST_REASONS] + [run for run in status.runs if run.hold][:1]:
        click.echo(f"{run.id}: {run.message}")
    told: dict[str, list[str]] = {}
    for run in status.runs:
        for notice in run.notices:
            told.setdefault(notice, []).append(run.id)
    for notice, (first, *others) in list(told.items())[:_MOST_REASONS]:
        click.echo(f"{first}{f' and {len(others)} more' if others else ''}: {notice}")
    if len(told) > _MOST_REASONS:
        click.echo(f"The runs have {count(len(told) - _MOST_REASONS, 'more notice')}: see each one's status.")
    say_next(_next_for_sweep(status, comparison))


def describe_missing_metric(status: SweepStatus) -> str:
    """Say if the sweep's runs lack the metric that is to judge them, as soon as that is likely."""
    sweep = status.sweep
    logged = list(dict.fromkeys(name for run in status.runs for name in run.metrics))
    wanted = sweep.by or status.runs[0].run.job.checkpoints.best
    if wanted in logged or not (wanted or (sweep.stop_early and not likely_metric(logged))):
        return ""
    # A score may come only after an epoch, so a run that is under way must have logged something like it.
    is_overdue = wanted and any(is_held_out(name) or name in wanted for name in logged)
    if not (is_overdue or RunState.SUCCEEDED in status.counts):
        return ""
    going = [(one, run) for one, run in zip(status.readers, status.runs, strict=True) if not run.done]
    if any(wanted in reader.scored(run).metrics for reader, run in going):  # it is only in event files
        return ""
    what, so_far = f"'{wanted}'" if wanted else "a score or a loss", "" if status.done else " so far"
    news = f"No run has logged {what}{so_far}.{did_you_mean(wanted or '', logged)}"
    news += f" They have: {', '.join(logged)}." if logged else ""
    news += " No trial can be stopped early without it." if sweep.stop_early else ""
    if status.done:
        return f"{news} To rank by one of them: jobkit compare {status.id} --by METRIC" if logged else news
    return f"{news} If --by should name another metric, begin again after: jobkit cancel {status.id}"


def show_comparison(comparison: Comparison, metrics: Sequence[str]) -> None:
    """Print the ranking as a table with these metrics, and say how it was ranked."""
    from jobkit.client.runs.comparison import setting_text

    has_best = comparison.uses == "best"
    rows = [
        [
            str(row.rank or "-"),
            row.status.id,
            row.status.state,
            *(_shortened(setting_text(value)) or "-" for value in row.differing.values()),
            *(["-" if row.value is None else format_number(row.value)] if has_best else []),
            *(
                format_number(row.status.metrics[name]) if name in row.status.metrics else "-"
                for name in metrics
            ),
        ]
        for row in comparison.runs
    ]
    best = [f"best {comparison.by}"] if has_best else []
    print_table(
        ["rank", "run", "state", *comparison.differing, *best, *map(comparison.heading, metrics)], rows
    )
    if comparison.by:
        end = "lowest" if comparison.goal == "min" else "highest"
        say(f"Ranked by the {comparison.uses} {comparison.by}, {end} first.")
    elif comparison.metrics:
        say(
            f"No metric looks like a score or a loss. Give compare or report one: --by {comparison.metrics[0]}"
        )
    elif any(row.status.state is RunState.SUCCEEDED for row in comparison.runs):
        say(f"There are no metrics to rank by. {HOW_TO_LOG_METRICS}")


def describe_size(runs: int, max_parallel: int | None) -> str:
    """Say how many runs a sweep has, and how many go at a time."""
    pace = f"{max_parallel} at a time" if max_parallel and max_parallel < runs else "all at once"
    return f"{count(runs, 'run')}, {pace}"


def _next_for_sweep(status: SweepStatus, comparison: Comparison) -> list[str]:
    commands = [f"why {run.id}" for run in status.runs if run.state is RunState.FAILED][:1]
    if RunState.CANCELLED in status.counts:
        commands.append(f"sweep --retry --cancelled {status.id}")
    elif RunState.FAILED in status.counts:
        commands.append(f"sweep --retry {status.id}")
    if not status.done:
        return [*commands, f"wait {status.id}", f"cancel {status.id}"]
    best = [f"pull {comparison.best.id} out/"] if comparison.best else []
    if comparison.best and comparison.best.checkpoint and not describe_missing_metric(status):
        best.append(f"pull {status.id}:best out/")
    return [*commands, f"compare {status.id}", f"report {status.id}", *best]


def _shortened(text: str) -> str:
    half = _LONGEST_SETTING // 2
    return text if len(text) <= _LONGEST_SETTING else f"{text[: half - 3]}...{text[-half:]}"

"""How a run is shown to a person."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from jobkit.cli.output import print_json, say_next
from jobkit.units import count, format_duration, format_size

if TYPE_CHECKING:
    from jobkit.client.logs import LogChunk
    from jobkit.client.state import RunStatus
    from jobkit.run import Cause

LEADING_METRICS = 3
HOW_TO_LOG_METRICS = (
    "A script logs them with jobkit.job.log_metrics, or prints lines that match the job's 'metrics.patterns'."
)

_COLOURS = {"succeeded": "green", "failed": "red", "cancelled": "yellow"}
_SHOWN_LAST_LINES = 12


def show_status(status: RunStatus, as_json: bool) -> None:
    if as_json:
        print_json(status.to_json())
        return
    click.echo(headline(status))
    checkpoint = status.checkpoint
    facts = {
        "reason" if status.done else "note": status.message,
        "metrics": format_metrics(status.metrics),
        "checkpoint": checkpoint and f"{checkpoint.name} ({format_size(checkpoint.bytes)})",
        "stored at": status.url.removeprefix("file://"),
    }
    for name, value in facts.items():
        if value:
            click.echo(f"  {name:<11} {value}")
    if status.state == "failed" and status.cause:
        show_last_lines(status.cause)
    say_next(_next_commands(status))


def headline(status: RunStatus) -> str:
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


def coloured(state: str) -> str:
    return click.style(state, fg=_COLOURS.get(state, "cyan"), bold=True)


def show_last_lines(cause: Cause) -> None:
    if cause.last_lines:
        click.echo("  last lines" + ("" if cause.rank is None else f" of rank {cause.rank}") + ":")
    for line in cause.last_lines[-_SHOWN_LAST_LINES:]:
        click.echo(f"    {line}")


def format_metrics(metrics: Mapping[str, float | None], most: int | None = None) -> str:
    shown = [f"{name}={format_number(value)}" for name, value in metrics.items()]
    return " ".join(shown[:most]) + (" ..." if most and shown[most:] else "")


def leading_metrics(status: RunStatus) -> str:
    """The few that say most, for one line."""
    from jobkit.client.comparison import by_interest

    names = by_interest(status.metrics, status.run.job.checkpoints.best)
    return format_metrics({name: status.metrics[name] for name in names[:LEADING_METRICS]})


def format_number(value: float | None) -> str:
    if value is None:
        return "nan"
    return str(int(value)) if value == int(value) and abs(value) < 1e12 else f"{value:.4g}"


def format_age(when: float) -> str:
    return f"{format_duration(max(0, round(time.time() - when)))} ago".replace(".0s", "s")


def labelled(chunk: LogChunk, label: bool) -> str:
    """The chunk's lines without the last line end, each marked with its process if `label`."""
    text = chunk.text.removesuffix("\n")
    prefix = f"[{chunk.source.replace('-', ' ')}] " if label else ""
    return prefix + text.replace("\n", f"\n{prefix}")


def _next_commands(status: RunStatus) -> list[str]:
    run = status.id
    if not status.done:
        return [f"logs -f {run}", f"cancel {run}"]
    if status.attempt == 0:  # there are no logs or outputs
        platform = [f"logs --platform {run}"] if status.run.submission.handle else []
        return [*(f"status {earlier}" for earlier in status.run.after), *platform, f"resume {run}"]
    pulls = [f"pull {run} out/", *([f"pull {run}:latest out/"] if status.checkpoint else [])]
    return (
        [*pulls, f"logs {run}", *([f"metrics {run}"] if status.metrics else [])]
        if status.state == "succeeded"
        else [f"why {run}", f"logs {run}", f"resume {run}"]
    )

"""The commands that show what runs have made: pull, metrics, compare, report and tensorboard."""

from __future__ import annotations

import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

import jobkit
from jobkit import system
from jobkit.cli import options
from jobkit.cli.options import LocalPath
from jobkit.cli.output import print_csv, print_json, say
from jobkit.cli.progress import ProgressDisplay
from jobkit.cli.views import HOW_TO_LOG_METRICS, show_comparison
from jobkit.errors import UsageError, did_you_mean
from jobkit.units import count, format_size

if TYPE_CHECKING:
    from jobkit.client.runs.comparison import Comparison

_DEFAULT_NAME = "report.html"


@click.command("pull")
@options.run_argument
@click.argument("dest", type=click.Path(file_okay=False), required=False)
@options.selection
@options.location
@options.as_json
def pull(
    run: str,
    dest: str | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    bucket: str | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Download a run's output folder, or one checkpoint.

    RUN alone gives the output folder with the checkpoints that are kept. RUN:latest, RUN:best or RUN:NAME
    gives one checkpoint, and prints its path; so does SWEEP:best.
    DEST is a folder, by default named after the run.
    """
    from jobkit.client.config.session import Session
    from jobkit.client.runs.state import checkpoint_json
    from jobkit.client.runs.sweeps import find_checkpoint

    with ProgressDisplay() as display:
        session, found, selector = find_checkpoint(Session(bucket, profile, display.line), run)
        handle = jobkit.RunHandle(session, found)
        pulled = handle.pull(dest or handle.id, selector, display.update, include=include, exclude=exclude)
    if as_json:
        checkpoint = pulled.checkpoint and checkpoint_json(handle.run, pulled.checkpoint)
        print_json(
            {"path": str(pulled.path), "files": pulled.files, "bytes": pulled.bytes, "checkpoint": checkpoint}
        )
        return
    say(f"Pulled {count(pulled.files, 'file')}, {format_size(pulled.bytes)}.")
    click.echo(pulled.path)


@click.command("metrics")
@options.run_argument
@click.argument("names", nargs=-1, metavar="[METRIC]...")
@click.option("--log", "log_scale", is_flag=True, help="Plot on a logarithmic scale.")
@click.option(
    "--usage", is_flag=True, help="The nodes' use of cards, CPU, memory and disk; a step is a second."
)
@options.location
@options.as_json
@options.as_csv
def metrics(
    run: str,
    names: tuple[str, ...],
    log_scale: bool,
    usage: bool,
    bucket: str | None,
    profile: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Plot a run's metrics in the terminal: all, or those named.

    Where a resumed attempt went back to a checkpoint, its values replace the earlier ones from that step on.
    --json and --csv give every value.
    """
    from jobkit.cli.samples import print_as_csv, print_as_json

    options.refuse_two_formats(as_json, as_csv)
    handle = jobkit.get_run(run, bucket=bucket, profile=profile, on_notice=say)
    curves = handle.usage() if usage else handle.curves()
    for name in names:
        if name not in curves:
            known = f"It has: {', '.join(curves)}." if curves else "It has logged none."
            raise UsageError(f"Run {handle.id} has no metric '{name}'.{did_you_mean(name, curves)} {known}")
    chosen = [curves[name] for name in dict.fromkeys(names or curves)]
    if as_json:
        print_as_json(handle.id, chosen)
    elif as_csv:
        print_as_csv(chosen)
    elif chosen:
        from jobkit.cli.plots import print_curves

        print_curves(chosen, log_scale)
    elif usage:
        say(
            f"Run {handle.id} has no sample of its nodes. The first is taken once it has trained for a second."
        )
    else:
        say(f"Run {handle.id} has logged no metrics. {HOW_TO_LOG_METRICS}")


@click.command("compare")
@options.runs_argument
@options.ranking
@click.option(
    "--best/--last",
    default=None,
    help="Which of a run's values counts. Default: the best for the metric in checkpoints.best, else the last.",
)
@options.location
@options.as_json
@options.as_csv
def compare(
    runs: tuple[str, ...],
    by: str | None,
    goal: str | None,
    best: bool | None,
    bucket: str | None,
    profile: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Rank runs, showing the settings that differ and the metrics.

    A sweep's id stands for all its runs. A run that failed, was cancelled or was stopped early is listed
    without a rank.
    """
    options.refuse_two_formats(as_json, as_csv)
    comparison = jobkit.compare(
        runs, by=by, goal=goal, best=best, bucket=bucket, profile=profile, on_notice=say
    )
    if as_json:
        print_json(comparison.to_json())
    elif as_csv:
        _print_comparison_csv(comparison)
    else:
        show_comparison(comparison, comparison.metrics)


def _print_comparison_csv(comparison: Comparison) -> None:
    from jobkit.client.runs.comparison import setting_text

    header = ["rank", "id", "state"]
    # A script may log a metric that has a parameter's name, such as lr.
    header += [f"params.{name}" if name in header else name for name in comparison.differing]
    header += [f"metrics.{name}" if name in header else name for name in comparison.metrics]
    best = [f"best {comparison.by}"] if comparison.uses == "best" else []
    rows = (
        [
            row.rank,
            row.status.id,
            row.status.state,
            *map(setting_text, row.differing.values()),
            *map(row.status.metrics.get, comparison.metrics),
            *([row.value] if best else []),
        ]
        for row in comparison.runs
    )
    print_csv([*header, *best], rows)


@click.command("report")
@options.runs_argument
@click.option(
    "--output",
    "-o",
    type=LocalPath(allow_dash=True),
    help=f"The file to write, or - for stdout. Default: {_DEFAULT_NAME}.",
)
@options.ranking
@options.location
@options.as_json
def report(
    runs: tuple[str, ...],
    output: Path | None,
    by: str | None,
    goal: str | None,
    bucket: str | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Write one HTML page about runs.

    It holds their ranking, curves, timeline, checkpoints and parameters, and needs no network and no other
    file. A sweep's id stands for all its runs.
    """
    path = None if str(output) == "-" else _destination(output)
    if as_json and path is None:
        raise UsageError("With --json, the page needs a file of its own. Give one to --output.")
    page = jobkit.report(runs, by=by, goal=goal, bucket=bucket, profile=profile, on_notice=say)
    content = page.encode("utf-8", "backslashreplace")
    if path is None:
        click.echo(content, nl=False)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with click.open_file(path, "wb", atomic=not path.exists() or path.is_file()) as file:
        file.write(content)
    if as_json:
        print_json({"path": str(path.absolute()), "bytes": len(content)})
    else:
        click.echo(path)


@click.command("tensorboard")
@options.runs_argument
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port. Default: 6006, or the next free one.",
)
@options.location
def tensorboard(runs: tuple[str, ...], port: int | None, bucket: str | None, profile: str | None) -> None:
    """Open runs in TensorBoard, until Ctrl-C.

    This fetches only their event files, and keeps them fresh. A run that wrote none is shown from its
    metrics. A sweep's id stands for all its runs.
    """
    from jobkit.api.functions import find_all
    from jobkit.client.config.session import Session
    from jobkit.client.report.board import Board

    readers = find_all(Session(bucket, profile, say), runs)
    for number in system.END_SIGNALS:  # so that the copies are removed then too
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="jobkit-tensorboard-") as folder:
        board = Board(readers, Path(folder))
        board.refresh()
        with suppress(KeyboardInterrupt):
            click.echo(board.serve(port))
            say(f"TensorBoard shows {count(len(readers), 'run')}. Press Ctrl-C to end it.")
            board.keep_fresh()


def _destination(output: Path | None) -> Path:
    """Only a file that the user named, or an earlier report, is replaced."""
    from jobkit.client.submit.own_results import REPORT_SIGNATURE

    if output and not output.is_dir():
        return output
    path = (output or Path()) / _DEFAULT_NAME
    if path.exists() and REPORT_SIGNATURE.encode() not in path.read_bytes():
        raise UsageError(f"{path} exists and is not a jobkit report. Name a file with --output.")
    return path

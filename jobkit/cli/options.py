"""The options and arguments that several commands share, and the kinds of value that they take."""

from __future__ import annotations

import functools
import glob
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

DAY = 86400

F = TypeVar("F", bound=Callable[..., Any])


class Count(click.ParamType):  # type: ignore[type-arg]  # older releases of click take no argument here
    """A whole number with a lower limit. click.IntRange would show as "INTEGER RANGE [x>=1]"."""

    name = "n"

    def __init__(self, least: int = 1) -> None:
        self._least = least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        number: int = click.INT.convert(value, param, ctx)
        if number < self._least:
            self.fail(f"it must be at least {self._least}, not {number}.", param, ctx)
        return number


class Duration(click.ParamType):  # type: ignore[type-arg]
    """Seconds, written as in a job file. A bare number counts in `unit` seconds."""

    name = "duration"

    def __init__(self, unit: int) -> None:
        self._unit = unit

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if re.fullmatch(r"[0-9]*\.?[0-9]+", str(value)):
            return float(value) * self._unit
        if re.fullmatch(r"0+[smhd]", str(value)):
            return 0.0
        from jobkit.backends.values import parse_duration

        try:
            return parse_duration(value)
        except ValueError as error:
            self.fail(f"it {error}", param, ctx)


class LocalPath(click.Path):
    """A path on this machine. A URL is refused, since it would make a folder called "obs:"."""

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "://" in str(value):
            self.fail(
                f"{value} is a URL. Give a path here; `jobkit sync-data` copies it to a bucket.", param, ctx
            )
        return super().convert(value, param, ctx)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
profile = click.option(
    "--profile", metavar="NAME", envvar="JOBKIT_PROFILE", show_envvar=True, help="Saved settings to use."
)
bucket = click.option(
    "--bucket",
    metavar="URL",
    envvar="JOBKIT_BUCKET",
    show_envvar=True,
    help="Where runs are stored: obs://, s3:// or a folder.",
)
detach = click.option("--detach", "-d", is_flag=True, help="Print the id and return at once.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV and nothing else.")
dry_run = click.option(
    "--dry-run", is_flag=True, help="Show the job, rank 0's command and the request. Write nothing."
)


def _complete_run(ctx: click.Context, _parameter: click.Parameter, beginning: str) -> list[str]:
    """Offer the runs that this machine submitted: completion must not wait for a bucket."""
    from jobkit.client.config.folders import data_dir

    return sorted(
        mark.stem for mark in (data_dir() / "runs").glob("*.json") if mark.stem.startswith(beginning)
    )


def complete_template(ctx: click.Context, _parameter: click.Parameter, beginning: str) -> list[str]:
    """Offer the shell the templates' names."""
    from jobkit.client.config.folders import template_names

    return [name for name in template_names() if name.startswith(beginning)]


def _complete_job(ctx: click.Context, parameter: click.Parameter, beginning: str) -> list[str]:
    files = [
        path for ending in ("*.yaml", "*.yml", "*/") for path in glob.glob(glob.escape(beginning) + ending)
    ]
    return [*complete_template(ctx, parameter, beginning), *sorted(files)]


def _together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    return lambda function: functools.reduce(
        lambda done, decorator: decorator(done), reversed(decorators), function
    )


location = _together(bucket, profile)
run_argument = click.argument("run", shell_complete=_complete_run)
runs_argument = click.argument(
    "runs", nargs=-1, required=True, metavar="RUN...", shell_complete=_complete_run
)
job_argument = click.argument("job", shell_complete=_complete_job)
ranking = _together(
    click.option(
        "--by", metavar="METRIC", help="Rank by this. Default: checkpoints.best, else an accuracy or a loss."
    ),
    click.option(
        "--goal",
        type=click.Choice(["max", "min"]),
        help="Which end is best. Default: checkpoints.goal, else min for a loss, error or perplexity.",
    ),
)
selection = _together(
    click.option(
        "--include", multiple=True, metavar="PATTERN", help="Only files that match, as in .gitignore."
    ),
    click.option(
        "--exclude", multiple=True, metavar="PATTERN", help="No files that match, as in .gitignore."
    ),
)
overrides = _together(
    click.option(
        "--set",
        "sets",
        multiple=True,
        metavar="KEY=VALUE",
        help="Set a parameter, or any key by its dotted name.",
    ),
    click.option(
        "--input", "inputs", multiple=True, metavar="NAME=SOURCE", help="Set an input to a URL or a path."
    ),
    click.option("--nodes", type=Count(), help="Number of nodes."),
    click.option("--devices", type=Count(), help="Devices on each node."),
)
after = click.option(
    "--after",
    multiple=True,
    metavar="RUN",
    shell_complete=_complete_run,
    help="Start only when this run has succeeded. May be repeated.",
)


def backend(default: str = "the profile's, or local") -> Callable[[F], F]:
    """Make the --backend option, with this default in its help."""
    return click.option("--backend", metavar="NAME", help=f"Where to run. Default: {default}.")


def refuse_two_formats(as_json: bool, as_csv: bool) -> None:
    """Refuse --json together with --csv."""
    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")

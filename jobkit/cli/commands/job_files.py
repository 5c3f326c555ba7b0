"""The commands that help to write a job file: templates, init and schema."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jobkit import system
from jobkit.cli import options
from jobkit.cli.options import LocalPath
from jobkit.cli.output import print_json, print_table, say, warn
from jobkit.units import count

if TYPE_CHECKING:
    from jobkit.client.jobfile import JobSpec


@click.command("templates")
@click.argument("name", required=False, shell_complete=options.complete_template)
@options.as_json
def templates(name: str | None, as_json: bool) -> None:
    """List the built-in jobs, or describe one.

    With NAME, show that template's inputs, parameters and presets.
    """
    from jobkit.client.jobfile import load_template, template_names

    if name is not None:
        details = _details(name, load_template(name))
        (print_json if as_json else _print_details)(details)
        return
    rows = [{"name": name, "description": load_template(name).description} for name in template_names()]
    if as_json:
        print_json(rows)
        return
    print_table(["name", "description"], [list(row.values()) for row in rows])
    say("\nSee one with `jobkit templates NAME`, and run it with `jobkit submit NAME`.")


def _details(name: str, spec: JobSpec) -> dict[str, Any]:
    return {
        "name": name,
        "description": spec.description,
        "inputs": {key: item and item.source for key, item in spec.inputs.items()},
        "params": {
            key: {**dict(rule), "default": spec.params.get(key, rule.default)}
            for key, rule in spec.declare.items()
        },
        "presets": spec.presets,
    }


def _print_details(details: dict[str, Any]) -> None:
    name = details["name"]
    click.echo(f"{name}: {details['description']}")
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("input", "default"): [(key, source or "-") for key, source in details["inputs"].items()],
        ("parameter", "type", "default", "meaning"): [
            (key, rule["type"], _value(rule["default"]), _meaning(rule))
            for key, rule in details["params"].items()
        ],
        ("preset", "sets"): [
            (preset, " ".join(f"{key}={_value(value)}" for key, value in params.items()))
            for preset, params in details["presets"].items()
        ],
    }
    for header, rows in tables.items():
        if rows:
            click.echo()
            print_table(header, rows)
    say(f"\nRun it:  jobkit submit {name} [--input NAME=SOURCE] [--set KEY=VALUE] [--set preset=NAME]")
    say(f"Edit it: jobkit init {name}")


def _value(value: Any) -> str:
    return "-" if value is None else ",".join(value) if isinstance(value, list) else str(value)


def _meaning(rule: dict[str, Any]) -> str:
    choices = f" One of: {', '.join(rule['choices'])}." if rule["choices"] else ""
    return f"{rule['help']}{choices}"


@click.command("init")
@click.argument("template", required=False, shell_complete=options.complete_template)
@click.argument("folder", required=False, type=LocalPath())
@click.option(
    "--from",
    "script",
    metavar="SCRIPT",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Write a job file for this Python script, which is read and not run.",
)
@options.as_json
def init(template: str | None, folder: Path | None, script: Path | None, as_json: bool) -> None:
    """Start a job from a template, or from a script that you have.

    A template is copied to FOLDER, by default the template's name: a job.yaml that stands
    alone, a schema for editors, and the code that the script needs.

    With --from, job.yaml is made from the script's argparse flags and imports, and the usual
    traps are listed by line. It goes in FOLDER, the code folder, by default the script's own.

    No file is ever replaced.

    \b
    Examples:
      jobkit init resnet-lincls probe
      jobkit submit probe/job.yaml
      jobkit init --from train.py
      jobkit init --from src/train.py .
    """
    if script is not None and folder is None:
        _from_script(script, None if template is None else Path(template), as_json)
    elif script is None and template is not None:
        _from_template(template, folder, as_json)
    else:
        raise click.UsageError("Give either a template (see `jobkit templates`) or --from SCRIPT.")


def _from_script(script: Path, folder: Path | None, as_json: bool) -> None:
    from jobkit.client.scaffold.from_script import draft_job

    drafted = draft_job(script, folder)
    job = str(drafted.job)
    if as_json:
        warnings = [finding._asdict() for finding in drafted.warnings]
        _print_written(drafted.job, [drafted.job], warnings, drafted.needs)
        return
    for finding in drafted.warnings:
        warn(f"{drafted.job.parent / finding.file}:{finding.line}: {finding.message}")
    click.echo(job)
    say("A sweep ranks by a metric. If the script prints its own, fill in 'metrics.patterns'.")
    say(f"Check the file, then run: {' '.join(['jobkit submit', _typed(job), *drafted.needs])}")


def _from_template(template: str, folder: Path | None, as_json: bool) -> None:
    from jobkit.client.scaffold.from_template import JOB_FILE, copy_template

    folder = folder or Path(template)
    written = copy_template(template, folder)
    job = str(folder / JOB_FILE)
    if as_json:
        _print_written(folder / JOB_FILE, written, [], [])
        return
    click.echo(job)
    say(f"Wrote {count(len(written), 'file')}. Edit them, then run: jobkit submit {_typed(job)}")


def _typed(path: str) -> str:
    """Spell a path for a suggested command. Every shell on Windows takes slashes, and Git Bash drops backslashes."""
    return system.quote(system.slashed(path))


def _print_written(
    job: Path, files: Sequence[Path], warnings: Sequence[object], needs: Sequence[str]
) -> None:
    paths = [str(path.absolute()) for path in files]
    print_json({"job": str(job.absolute()), "files": paths, "warnings": warnings, "needs": needs})


@click.command("schema")
def schema() -> None:
    """Print the JSON Schema of job files.

    With it, an editor completes keys and marks mistakes. Save it as job.schema.json,
    and start a job file with this line:

    \b
      # yaml-language-server: $schema=job.schema.json
    """
    from jobkit.client.jobfile.spec import job_schema

    print_json(job_schema())

"""What --dry-run shows of a submission."""

from __future__ import annotations

import dataclasses
import shlex
from typing import Any

import click
import yaml

from jobkit.cli.output import print_json, say
from jobkit.client.schedule.lifecycle import Preview
from jobkit.model.resolved_job import Input, ResolvedJob


def show_preview(preview: Preview, as_json: bool) -> None:
    """Print rank 0's command, the job and the request, as YAML or JSON."""
    document = {
        "job": _with_job_file_keys(preview.run.job),
        "command": preview.command,
        "backend": preview.run.backend,
        "after": preview.run.after,
        "request": preview.request,
    }
    if as_json:
        print_json(document)
        return
    job = preview.run.job
    defaults = _with_job_file_keys(ResolvedJob("", [], inputs=dict.fromkeys(job.inputs, Input(""))))
    readable = {
        "command": shlex.join(preview.command),
        **{key: document[key] for key in ("backend", "after") if document[key]},
        "job": _without_defaults(_with_job_file_keys(job), defaults),
        "request": preview.request,
    }
    click.echo(
        yaml.dump(readable, Dumper=_Readable, allow_unicode=True, sort_keys=False, width=1 << 20), nl=False
    )
    say("Dry run: nothing was written. Keys at their defaults are left out; --json has them all.")


def _without_defaults(keys: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_defaults(value, defaults[key]) if isinstance(defaults.get(key), dict) else value
        for key, value in keys.items()
        if key not in defaults or value != defaults[key]
    }


def _with_job_file_keys(job: ResolvedJob) -> dict[str, Any]:
    """The record spells two keys otherwise, and what is shown should work after --set."""
    keys = dataclasses.asdict(job)
    del keys["written"], keys["launchers"]
    keys["metrics"] = {"patterns": keys.pop("metric_patterns")}
    keys["inputs"] = {name: {"from": item.pop("source"), **item} for name, item in keys["inputs"].items()}
    return keys


class _Readable(yaml.SafeDumper):
    """Shows a script as its lines."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_Readable.add_representer(str, _Readable.represent_text)

"""Gathers what the bucket knows of some runs, and lays it out on one page."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from jobkit import __version__
from jobkit.client.comparison import Comparison, by_interest, compare_runs, setting_text, settings_of
from jobkit.client.curves import Curve
from jobkit.client.group import in_parallel
from jobkit.client.handle import RunHandle
from jobkit.client.report.charts import COLOURS, chart
from jobkit.client.report.gantt import timeline
from jobkit.client.report.markup import Markup, join, number, row, table, tag
from jobkit.client.state import RunStatus
from jobkit.client.timeline import AttemptStory, read_timeline
from jobkit.manifest import Manifest
from jobkit.units import count, format_duration, format_size

SIGNATURE = '<meta name="generator" content="jobkit">'

_METRICS_IN_A_TABLE = 4
_CHECKPOINTS_IN_ALL = 60
_LAST_LINES = 12


@dataclass(frozen=True)
class _Entry:
    index: int  # its place in the ranking, which gives it its colour
    status: RunStatus
    curves: dict[str, Curve]
    stories: list[AttemptStory]
    checkpoints: list[Manifest]

    @property
    def label(self) -> Markup:
        return tag("span", self.status.id, class_=f"run c{self.index % COLOURS}")


def render_report(handles: Sequence[RunHandle], by: str | None = None, goal: str | None = None) -> str:
    comparison = compare_runs(in_parallel(RunHandle.summary, handles), by, goal)
    by_url = {handle.url: handle for handle in handles}

    def gather(index: int) -> _Entry:
        status = comparison.runs[index].status
        handle = by_url[status.run.url]
        stories = read_timeline(handle.session.storage, status)
        return _Entry(index, status, handle.curves(), stories, handle.checkpoints())

    entries = in_parallel(gather, range(len(handles)))
    lanes = [(entry.label, entry.status.run, entry.stories, entry.checkpoints) for entry in entries]
    sections = {
        "Runs": _runs(comparison, entries),
        "Curves": _curves(comparison, entries),
        "Timeline": timeline(lanes),
        "Failures": _failures(entries),
        "Checkpoints": _checkpoints(comparison, entries),
        "Parameters": _parameters(comparison, entries),
    }
    body = (tag("section", tag("h2", name), part, id=name.lower()) for name, part in sections.items() if part)
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        signature=SIGNATURE,
        title=join([_title(entries)]),
        summary=join([_summary(comparison, entries)]),
        sections=join(body),
        footer=join([f"Written by jobkit {__version__} at {_when(time.time())}."]),
    )


def _title(entries: Sequence[_Entry]) -> str:
    runs = [entry.status.run for entry in entries]
    sweeps = {run.labels.get("sweep", "") for run in runs}
    if len(runs) == 1:
        return runs[0].id
    return (len(sweeps) == 1 and sweeps.pop()) or ", ".join(sorted({run.job.name for run in runs})[:4])


def _summary(comparison: Comparison, entries: Sequence[_Entry]) -> str:
    runs = [entry.status.run for entry in entries]
    facts = [
        f"{count(len(runs), 'run')} on {', '.join(sorted({run.backend for run in runs}))}",
        f"submitted {_when(min(run.created for run in runs))}",
    ]
    if comparison.by and comparison.best and len(runs) > 1:
        facts.append(f"best {comparison.by} {number(comparison.best.metrics[comparison.by])}")
    return " · ".join(facts)


def _runs(comparison: Comparison, entries: Sequence[_Entry]) -> Markup:
    metrics = comparison.metrics[:_METRICS_IN_A_TABLE]
    rows = []
    for compared, entry in zip(comparison.runs, entries, strict=True):
        status = entry.status
        shown = tag("input", type="checkbox", checked="", autocomplete="off", title="Show its curves")
        running = sum(story.seconds["running"] for story in entry.stories)
        rows.append(
            row(
                compared.rank or "–",
                tag("label", shown, entry.label),
                tag("span", status.state, class_=f"state {status.state}-state", title=status.message or None),
                *(tag("code", setting_text(value) or "–") for value in compared.differing.values()),
                *(number(status.metrics[name]) if name in status.metrics else "–" for name in metrics),
                format_duration(running),
                data_row=entry.index,
            )
        )
    return table(
        ["rank", "run", "state", *comparison.differing, *map(comparison.heading, metrics), "running time"],
        rows,
    )


def _curves(comparison: Comparison, entries: Sequence[_Entry]) -> Markup:
    logged = dict.fromkeys(name for entry in entries for name in entry.curves)
    charts = [
        chart(name, {entry.index: entry.curves[name] for entry in entries if name in entry.curves})
        for name in by_interest(logged, comparison.by)
    ]
    if not any(charts):
        return tag("p", "No metric has a course to show.", class_="card note")
    return tag("div", *charts, class_="charts")


def _failures(entries: Sequence[_Entry]) -> Markup:
    parts = []
    for entry in entries:
        causes = [(f", attempt {story.attempt}", story.cause) for story in entry.stories if story.cause]
        for where, cause in causes or ([("", entry.status.cause)] if entry.status.cause else []):
            if cause.kind != "cancel":
                lines = tag("pre", "\n".join(cause.last_lines[-_LAST_LINES:])) if cause.last_lines else None
                parts.append(
                    tag("div", tag("p", entry.label, f"{where}: {cause.message}"), lines, class_="card")
                )
    return join(parts)


def _checkpoints(comparison: Comparison, entries: Sequence[_Entry]) -> Markup:
    most = max(1, _CHECKPOINTS_IN_ALL // len(entries))
    shown = [(entry, manifest) for entry in entries for manifest in entry.checkpoints[:most]]
    if not shown:
        return tag("p", "No checkpoint has been committed.", class_="card note")
    names = dict.fromkeys(name for _, manifest in shown for name in manifest.metrics)
    metrics = by_interest(names, comparison.by)[:3]
    rows = (
        row(
            entry.label if manifest is entry.checkpoints[0] else None,
            tag("code", manifest.name),
            "–" if manifest.step is None else f"{manifest.step:,}",
            manifest.attempt,
            format_size(manifest.bytes),
            *(number(manifest.metrics[name]) if name in manifest.metrics else "–" for name in metrics),
            _when(manifest.created),
        )
        for entry, manifest in shown
    )
    older = sum(len(entry.checkpoints) for entry in entries) - len(shown)
    note = tag("p", f"Not shown: {count(older, 'older checkpoint')}.", class_="note") if older else None
    return join([table(["run", "checkpoint", "step", "attempt", "size", *metrics, "saved"], rows), note])


def _parameters(comparison: Comparison, entries: Sequence[_Entry]) -> Markup:
    shared = [
        tag("div", tag("dt", name), tag("dd", tag("code", setting_text(value))))
        for name, value in settings_of(entries[0].status.run).items()
        if name not in comparison.differing
    ]
    note = "These are the same in every run. Those that differ are in the first table."
    return join([tag("dl", *shared, class_="card"), tag("p", note, class_="note") if entries[1:] else None])


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))

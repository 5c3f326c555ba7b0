"""Gathers what the bucket knows of some runs, and lays it out on one page."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from jobkit import __version__
from jobkit.client.report.charts import Chart, Clock, Plot, Sketch, chart, number, sketch, usage_chart
from jobkit.client.runs.comparison import Comparison, by_interest, compare_runs, setting_text, settings_of
from jobkit.client.runs.reader import PARALLEL_RUNS, RunReader
from jobkit.client.runs.state import RunStatus
from jobkit.client.runs.timeline import PHASES, AttemptStory, read_timeline
from jobkit.client.runs.usage import describe_share, joined_usage_curves, read_usage, total_of
from jobkit.client.submit.own_results import REPORT_SIGNATURE
from jobkit.model.manifest import Manifest
from jobkit.model.run import Cause, NodeStatus
from jobkit.model.states import RunState
from jobkit.model.usage import AVERAGED, MEASURES
from jobkit.storage.pool import map_in_threads
from jobkit.units import count, format_duration, format_size

_METRICS_IN_A_TABLE = 4
_CHECKPOINTS_IN_ALL = 60
_METRICS_OF_A_CHECKPOINT = 3
_MARKS_IN_A_LANE = 60
_NODES_IN_ALL = 64
_COLOURS = 8  # the classes c0 to c7 of the style sheet


@dataclass(frozen=True)
class _Entry:
    """All that the page shows of one run."""

    index: int  # its place in the ranking, which gives it its colour
    status: RunStatus
    curves: dict[str, Sketch]
    stories: list[AttemptStory]
    checkpoints: list[Manifest]
    usage: dict[str, Sketch]  # by measure, of all nodes together
    nodes: list[NodeStatus]  # of the last attempt that has samples

    @property
    def running_seconds(self) -> float:
        return sum(story.seconds["running"] for story in self.stories)

    @property
    def failures(self) -> list[tuple[int | None, Cause]]:
        """Each failure with its attempt. A run that failed outside any attempt has None for that."""
        causes: list[tuple[int | None, Cause | None]] = [
            (s.attempt, s.cause) for s in self.stories if s.cause
        ]
        return [
            (attempt, cause)
            for attempt, cause in causes or [(None, self.status.cause)]
            if cause and cause.kind.state is RunState.FAILED
        ]

    def marks(self, story: AttemptStory) -> list[Manifest]:
        """Pick the checkpoints of one attempt that its lane has room for."""
        own = [manifest for manifest in self.checkpoints if manifest.attempt == story.attempt]
        return own[:: len(own) // _MARKS_IN_A_LANE + 1]


def render_report(readers: Sequence[RunReader], by: str | None = None, goal: str | None = None) -> str:
    """Return one self-contained HTML page that ranks these runs by the metric `by`."""
    comparison = compare_runs(map_in_threads(RunReader.scored, readers, PARALLEL_RUNS), readers, by, goal)
    by_url = {reader.run.url: reader for reader in readers}

    def gather(index: int) -> _Entry:
        status = comparison.runs[index].status
        reader = by_url[status.run.url]
        stories = read_timeline(reader.session.storage, status)
        curves = {name: sketch(curve, len(readers)) for name, curve in reader.curves().items()}
        nodes = read_usage(reader.session.storage, status.run)
        usage = {
            name: sketch(one, len(readers)) for name, one in joined_usage_curves(status.run, nodes).items()
        }
        nodes = [node for node in nodes if node.attempt == nodes[-1].attempt]
        return _Entry(index, status, curves, stories, reader.checkpoints(), usage, nodes)

    entries = map_in_threads(gather, range(len(readers)), PARALLEL_RUNS)
    metrics = comparison.metrics[:_METRICS_IN_A_TABLE]
    most = max(1, _CHECKPOINTS_IN_ALL // len(entries))
    checkpoints = [(entry, manifest) for entry in entries for manifest in entry.checkpoints[:most]]
    saved_metrics = dict.fromkeys(name for _, manifest in checkpoints for name in manifest.metrics)
    return _template().render(
        title=_title(entries),
        summary=_summary(comparison, entries),
        comparison=comparison,
        entries=entries,
        metrics=metrics,
        metric_headings=[comparison.heading(name) for name in metrics],
        charts=_charts(comparison, entries),
        usage_charts=_usage_charts(entries),
        usage_headings={
            name: f"{title}, {'mean' if name in AVERAGED else 'peak'}"
            for name, title in MEASURES.items()
            if any(name in entry.usage for entry in entries)
        },
        most_nodes=max(1, _NODES_IN_ALL // len(entries)),
        clock=_clock(entries),
        checkpoints=checkpoints,
        checkpoint_metrics=by_interest(saved_metrics, comparison.by)[:_METRICS_OF_A_CHECKPOINT],
        older_checkpoints=sum(len(entry.checkpoints) for entry in entries) - len(checkpoints),
        settings=settings_of(entries[0].status.run),
        now=time.time(),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number, setting=setting_text, duration=format_duration, size=format_size, when=_when
    )
    environment.globals.update(
        signature=REPORT_SIGNATURE,
        version=__version__,
        plot=Plot,
        phases=PHASES,
        count=count,
        share=describe_share,
    )
    environment.globals["colour"] = lambda index: f"c{index % _COLOURS}"
    return environment.get_template("page.html")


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
        facts.append(f"best {comparison.by} {number(comparison.runs[0].value)}")
    bill = total_of([entry.status.bill for entry in entries])
    return " · ".join([*facts, str(bill)] if bill.card_hours else facts)


def _charts(comparison: Comparison, entries: Sequence[_Entry]) -> list[Chart]:
    logged = dict.fromkeys(name for entry in entries for name in entry.curves)
    charts = (
        chart(name, {entry.index: entry.curves[name] for entry in entries if name in entry.curves})
        for name in by_interest(logged, comparison.by)
    )
    return list(filter(None, charts))


def _usage_charts(entries: Sequence[_Entry]) -> list[Chart]:
    charts = (
        usage_chart(
            f"{title}, %", {entry.index: entry.usage[name] for entry in entries if name in entry.usage}
        )
        for name, title in MEASURES.items()
    )
    return list(filter(None, charts))


def _clock(entries: Sequence[_Entry]) -> Clock | None:
    ends = [
        (phase.end or phase.start) - entry.status.run.created
        for entry in entries
        for story in entry.stories
        for phase in story.phases
    ]
    return Clock(max(0.1, *ends)) if ends else None


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))

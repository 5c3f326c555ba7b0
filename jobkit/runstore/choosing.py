"""Which checkpoint is meant: for a resume, `--from`, RUN:latest, RUN:best and run:// alike.

Every function takes manifests newest first and returns candidates in order, so that a caller can fall back
on the next if one is damaged.
"""

from __future__ import annotations

import posixpath
from typing import Iterable, Sequence

from jobkit.errors import NotFoundError, UsageError, did_you_mean
from jobkit.model.file_names import read_name, shown
from jobkit.model.manifest import Manifest
from jobkit.model.resolved_job import Checkpoints, default_goal
from jobkit.model.run import Run, Submission


def choose(manifests: Sequence[Manifest], selector: str, run: Run) -> list[Manifest]:
    """What `latest`, `best`, a name or an id means. Only a name or an id can mean an unconfirmed save."""
    if selector not in ("latest", "best") and manifests:
        return [_by_name(manifests, selector, run)]
    if not any(manifest.whole for manifest in manifests):
        unconfirmed = f" '{manifests[0].name}' is kept, but may be cut short." if manifests else ""
        raise NotFoundError(f"Run {run.id} has no committed checkpoint.{unconfirmed}")
    if selector == "latest":
        return latest(manifests)
    metric = run.job.checkpoints.best
    if not metric:
        raise UsageError(f"Run {run.id} names no metric in 'checkpoints.best'. Use 'latest' or a name.")
    ranked = by_merit(manifests, run.job.checkpoints)
    if not ranked:
        raise NotFoundError(
            f"No checkpoint of run {run.id} has the metric '{metric}' (checkpoints.best)."
            f"{other_metrics(manifests, metric)} Use 'latest' or a name from: jobkit ckpt list {run.id}"
        )
    return ranked


def other_metrics(manifests: Iterable[Manifest], wanted: str) -> str:
    """The sentences that name the metrics which the saves have in place of the wanted one."""
    names = sorted({name for manifest in manifests for name in manifest.metrics} - {wanted})
    return (
        f"{did_you_mean(wanted, names)} They have: {', '.join(names)}." if names else " They have no other."
    )


def resumable(manifests: Iterable[Manifest]) -> list[Manifest]:
    """Whole saves, the newest with training state first. A best.pt or an export is the last resort."""
    # Once a script commits, a save that was merely seen may be one shard of many.
    return sorted(
        (manifest for manifest in manifests if manifest.whole),
        key=lambda manifest: (manifest.exact, not side_of(manifest), manifest.has_state, manifest.id),
        reverse=True,
    )


def latest(manifests: Iterable[Manifest]) -> list[Manifest]:
    """The save to resume from, or the final export of a run that trained to its end."""
    ranked = resumable(manifests)
    # A run that had succeeded may have been resumed, and have trained past that export.
    last = max((manifest.attempt for manifest in ranked), default=0)
    return sorted(
        ranked, key=lambda save: save.id if save.final and save.attempt == last else "", reverse=True
    )


def for_attempt(manifests: Sequence[Manifest], submissions: Sequence[Submission]) -> list[Manifest]:
    """What a new attempt may start from. `resume --from` hides all that was saved between it and then."""
    wanted = visible(manifests, submissions)
    asked = next((submission for submission in reversed(submissions) if submission.resume_from), None)
    if asked is None:
        return resumable(wanted)
    since = resumable(manifest for manifest in wanted if manifest.attempt >= asked.first_attempt)
    named = [manifest for manifest in wanted if manifest.id == asked.resume_from]
    before = resumable(manifest for manifest in wanted if manifest.id < (asked.resume_from or ""))
    sides = [manifest for manifest in since if side_of(manifest)]
    return [*(manifest for manifest in since if not side_of(manifest)), *named, *before, *sides]


def visible(manifests: Sequence[Manifest], submissions: Sequence[Submission]) -> list[Manifest]:
    """The saves that the last `resume --from` has not left behind."""
    asked = next((submission for submission in reversed(submissions) if submission.resume_from), None)
    return [
        manifest
        for manifest in manifests
        if asked is None
        or manifest.attempt >= asked.first_attempt
        or manifest.id <= (asked.resume_from or "")
    ]


def by_merit(manifests: Iterable[Manifest], policy: Checkpoints) -> list[Manifest]:
    """Whole saves that have the policy's metric, best first. The newer of two equals wins."""
    metric = policy.best or ""
    sign = -1 if (policy.goal or default_goal(metric)) == "min" else 1
    scored = [
        manifest for manifest in manifests if manifest.whole and manifest.metrics.get(metric) is not None
    ]
    return sorted(
        scored, key=lambda manifest: (sign * (manifest.metrics[metric] or 0), manifest.id), reverse=True
    )


def side_of(manifest: Manifest) -> str:
    """The word, such as "best", by which a script set this save apart from its usual ones."""
    return read_name(manifest.name).side


def _by_name(manifests: Sequence[Manifest], selector: str, run: Run) -> Manifest:
    """A save answers to its id, its name, the end of its name and the path of any of its files."""
    wanted = selector.strip("/")
    ordered = sorted(manifests, key=lambda manifest: not manifest.whole)
    for manifest in ordered:
        if wanted in (manifest.id, manifest.name) or any(wanted == shown(f.path) for f in manifest.files):
            return manifest
    namesakes = {m.name: m for m in reversed(ordered) if posixpath.basename(m.name) == wanted}
    if len(namesakes) == 1:
        return namesakes.popitem()[1]
    hint = did_you_mean(wanted, namesakes or ["latest", "best", *(manifest.name for manifest in manifests)])
    raise UsageError(f"Run {run.id} has no checkpoint '{selector}'.{hint} See: jobkit ckpt list {run.id}")

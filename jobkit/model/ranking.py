"""Which metric says how good a run is, when the user has not named one."""

from __future__ import annotations

import re
from typing import Iterable

from jobkit.model.resolved_job import default_goal

_SCORE = re.compile(r"acc|top_?\d|score|(?<![a-z])(f1|map|auc|iou|miou|bleu)(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"val|test", re.IGNORECASE)


def likely_metric(metrics: Iterable[str]) -> str | None:
    """Choose a score or a loss: one on held-out data first, and then a score before a loss."""
    names = set(filter(is_judged, metrics))
    return min(
        (name for name in names if names.isdisjoint(other_spellings(name))),
        key=lambda name: (not is_held_out(name), not _SCORE.search(name), len(name), name),
        default=None,
    )


def is_judged(metric: str) -> bool:
    """Whether the name is that of a score or a loss, and not of a learning rate or a counter."""
    return bool(_SCORE.search(metric)) or default_goal(metric) == "min"


def is_held_out(metric: str) -> bool:
    """Whether the name is that of a validation or test metric."""
    return bool(_HELD_OUT.search(metric))


def other_spellings(tag: str) -> set[str]:
    """Trainer logs its `loss` as `train/loss`, and its `eval_loss` as `eval/loss`."""
    return {tag.replace("/", "_", 1), tag[len("train/") :] if tag.startswith("train/") else tag} - {tag}


def sign_of(metric: str, goal: str | None) -> int:
    """The factor that makes a higher value of the metric the better one."""
    return -1 if (goal or default_goal(metric)) == "min" else 1

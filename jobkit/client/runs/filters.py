"""Which runs `jobkit list` shows, as far as their records can tell."""

from __future__ import annotations

import fnmatch
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jobkit.client.config.session import Session
from jobkit.errors import UsageError
from jobkit.model.run import Run


@dataclass(frozen=True)
class RunFilter:
    """Conditions that must all hold."""

    name: str | None = None  # a part of the job's name or the run's id, or a pattern for all of either
    params: Sequence[str] = ()  # KEY=VALUE
    user: str | None = None
    newer_than: float | None = None  # seconds
    older_than: float | None = None

    def __post_init__(self) -> None:
        for condition in self.params:
            if "=" not in condition.lstrip("="):
                raise UsageError(f"--param needs KEY=VALUE, such as lr=0.1, and not '{condition}'.")

    def candidates(self, session: Session) -> Iterator[str]:
        """The ids of the runs of the right age, newest first. The index tells that without their records."""
        now = time.time()
        for entry in session.distinct_entries():
            if self.newer_than is not None and now - entry.created > self.newer_than:
                return
            if self.older_than is None or now - entry.created >= self.older_than:
                yield entry.run_id

    def admits(self, run: Run) -> bool:
        """Whether the run meets the other conditions."""
        return (
            self.user in (None, run.user)
            and (self.name is None or any(_is_called(text, self.name) for text in (run.job.name, run.id)))
            and all(_has_param(run, condition) for condition in self.params)
        )


def _is_called(text: str, name: str) -> bool:
    return name.lower() in text.lower() or fnmatch.fnmatchcase(text.lower(), name.lower())


def _has_param(run: Run, condition: str) -> bool:
    key, _, wanted = (part.strip() for part in condition.partition("="))
    value = run.job.params.get(key, run.job.params.get(key.removeprefix("params.")))
    if value is None:
        return wanted == "null"
    if isinstance(value, list):
        return [_plain(item) for item in value] == [_plain(item) for item in wanted.strip("[]").split(",")]
    return _plain(value) == _plain(wanted)


def _plain(value: object) -> float | str:
    """Parameters are kept as they were typed, and 1e-3 is the same as 0.001."""
    text = str(value).strip()
    try:
        return text if text.lower() == "nan" else float(text)
    except ValueError:
        return text.lower() if text.lower() in ("true", "false") else text

"""A profile and a bucket: where runs are stored and found."""

from __future__ import annotations

import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jobkit.backends.base import Backend
from jobkit.backends.registry import backend_class
from jobkit.client.config.folders import data_dir, default_bucket
from jobkit.client.config.profiles import load_profile
from jobkit.errors import NotFoundError, UsageError, did_you_mean
from jobkit.model import records
from jobkit.model.run import Run, RunPaths
from jobkit.model.sweep import sweep_url
from jobkit.runstore.checkpoints import split_run_url
from jobkit.runstore.history import load_run
from jobkit.storage.api import Storage
from jobkit.storage.location import parse

_END_OF_TIME_MS = 10**14 - 1
_SEARCHED_RUNS = 5000
LAST = "last"  # stands for the run or sweep that this machine submitted or resumed last


class IndexEntry(NamedTuple):
    """What the index says of one run."""

    run_id: str
    created: float
    url: str


class Session:
    """The profile, storage and bucket that a command works with, and the way to tell its user something."""

    def __init__(
        self,
        bucket: str | None = None,
        profile: str | None = None,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self.profile_name = profile or os.environ.get("JOBKIT_PROFILE") or None
        self.profile = load_profile(self.profile_name)
        self.notify = notify or (lambda message: None)
        self.storage = Storage(self.profile.storage, on_notice=self.notify)
        chosen = bucket or os.environ.get("JOBKIT_BUCKET") or self.profile.bucket
        self.bucket = parse(chosen or str(default_bucket())).url.rstrip("/")
        self._is_bucket_named = bool(bucket or os.environ.get("JOBKIT_BUCKET") or self.profile_name)

    def backend(self, name: str) -> Backend:
        """Make the backend of this name."""
        return backend_class(name)(self.storage, self.profile.storage)

    def save(self, run: Run) -> None:
        """Store a run's record, new or changed."""
        self.storage.write_bytes(run.paths.record, records.dump(run))

    def add(self, run: Run) -> None:
        """Record a new run. Buckets list in name order only, so the index counts time backwards."""
        entry = f"{_END_OF_TIME_MS - int(run.created * 1000):014d}-{run.id}"
        self.storage.write_bytes(f"{self.bucket}/index/{entry}", b"")
        self.bookmark(run.id)
        self.save(run)  # last, so that a client that is killed leaves no run that the list lacks

    def bookmark(self, name: str) -> None:
        """Remember where a run or sweep is stored."""
        with suppress(OSError):  # only a convenience
            _bookmark(name).parent.mkdir(parents=True, exist_ok=True)
            _bookmark(name).write_text(json.dumps({"bucket": self.bucket, "profile": self.profile_name}))
            os.utime(_bookmark(name), ns=(time.time_ns(),) * 2)  # the file system's own clock is coarser

    def drop_bookmark(self, name: str) -> None:
        """Forget a run or sweep that has been removed from this bucket."""
        if _read_bookmark(name)[0] == self.bucket:
            with suppress(OSError):
                _bookmark(name).unlink()

    def expand(self, reference: str) -> str:
        """Replace the word "last" with the id that it stands for: in this bucket, if the user has named one."""
        if reference.strip() != LAST:
            return reference.strip()
        for mark in sorted(_bookmark(LAST).parent.glob("*.json"), key=_written_at, reverse=True):
            if not self._is_bucket_named or _read_bookmark(mark.stem)[0] == self.bucket:
                return mark.stem
        where = f" to {self.bucket}" if self._is_bucket_named else ""
        raise UsageError(f"There is no last run: this machine has submitted none{where}. See `jobkit list`.")

    def index(self) -> Iterator[IndexEntry]:
        """List the bucket's runs, newest first. One that is being removed may have lost its record."""
        for info in self.storage.list(f"{self.bucket}/index"):
            if entry := re.fullmatch(r"([0-9]{14})-([^/]+)", info.key):
                created = (_END_OF_TIME_MS - int(entry[1])) / 1000
                yield IndexEntry(entry[2], created, f"{self.bucket}/index/{info.key}")

    def distinct_entries(self) -> Iterator[IndexEntry]:
        """List each run once. An old bucket can hold two entries for one."""
        seen = set()
        for entry in self.index():
            if entry.run_id not in seen:
                seen.add(entry.run_id)
                yield entry

    def run_ids(self) -> Iterator[str]:
        """List the ids of the bucket's runs, newest first."""
        return (entry.run_id for entry in self.distinct_entries())

    def load(self, run_id: str) -> Run | None:
        """Read the run with exactly this id, if the bucket has it."""
        try:
            return load_run(self.storage, RunPaths.in_bucket(self.bucket, run_id).url)
        except NotFoundError:
            return None

    def find(self, reference: str) -> tuple[Session, Run]:
        """Find a run by its id, a unique beginning of that, its URL or "last", with the session that reaches it."""
        reference = self.expand(reference.strip().removeprefix("run://"))
        if "/" in reference or os.sep in reference:
            url = parse(reference).url.rstrip("/").removesuffix("/run.json")
            session = Session(RunPaths(url).bucket, self.profile_name, self.notify)
            try:
                return session, load_run(session.storage, url)
            except NotFoundError as error:
                raise UsageError(f"{error} A run's URL ends in /runs/ID.") from error
        run = self.load(reference) if reference.strip(".") else None
        if run:
            return self, run
        elsewhere = self.bookmarked(reference)
        run = elsewhere.load(reference) if elsewhere else None
        if elsewhere and run:
            return elsewhere, run
        is_sweep = elsewhere and elsewhere.storage.stat(sweep_url(elsewhere.bucket, reference))
        owner = elsewhere if elsewhere and is_sweep else self
        run = owner.load(run_id := owner.id_beginning_with(reference))
        if run is None:
            raise UsageError(
                f"Run {run_id} has lost its record. To remove what is left of it: jobkit rm {run_id}"
            )
        return owner, run

    def find_in_bucket(self, reference: str) -> Run:
        """Find a run that a new job depends on, and that must therefore be in this session's bucket."""
        owner, run = self.find(reference)
        if owner.bucket != self.bucket:
            raise UsageError(f"run {run.id} is in {owner.bucket}. Submit with that --bucket.")
        return run

    def bookmarked(self, name: str) -> Session | None:
        """Return the session with which this machine submitted a run or sweep, so that it needs no --bucket."""
        bucket, profile = _read_bookmark(name)
        return Session(bucket, self.profile_name or profile, self.notify) if bucket else None

    def id_beginning_with(self, beginning: str) -> str:
        """Find the one id in the index that begins like this."""
        known = list(itertools.islice(self.run_ids(), _SEARCHED_RUNS))
        if beginning in known:
            return beginning
        # When run 1 of a sweep has been removed, its id must not come to mean run 10.
        is_whole_id = re.search(r"-sweep-[a-z0-9]{6}-[0-9]+$", beginning)
        matches = [one for one in known if beginning and not is_whole_id and one.startswith(beginning)]
        if len(matches) > 1 and self.storage.stat(sweep_url(self.bucket, beginning)):
            raise UsageError(
                f"{beginning} is a sweep, and this takes one run, such as {matches[-1]}. "
                f"For all of them: jobkit status {beginning}"
            )
        if len(matches) > 1:
            raise UsageError(
                f"'{beginning}' begins {len(matches)} runs. Name one; the newest are {', '.join(matches[:3])}."
            )
        if not matches:
            hint = did_you_mean(beginning, known) or " See `jobkit list`, or give --bucket."
            raise UsageError(f"There is no run '{beginning}' in {self.bucket}.{hint}")
        return matches[0]


def split_reference(reference: str) -> tuple[str, str | None]:
    """Split RUN, RUN:CHECKPOINT or run://RUN/CHECKPOINT into the run, which may be a URL, and the checkpoint."""
    if reference.strip().startswith("run://"):
        run, selector = split_run_url(reference.strip())
        if ":" not in run:
            return run, selector
        reference = reference.strip().removeprefix("run://").rstrip("/")
    scheme, separator, rest = reference.rpartition("://")
    drive, rest = os.path.splitdrive(rest)
    run, colon, selector = rest.partition(":")
    return scheme + separator + drive + run, (selector or "latest") if colon else None


def _bookmark(name: str) -> Path:
    return data_dir() / "runs" / f"{name}.json"


def _read_bookmark(name: str) -> tuple[str | None, str | None]:
    """Its bucket and profile."""
    try:
        mark = json.loads(_bookmark(name).read_text())
        return mark["bucket"], mark["profile"]
    except (OSError, ValueError, KeyError, TypeError):
        return None, None


def _written_at(mark: Path) -> int:
    try:
        return mark.stat().st_mtime_ns
    except FileNotFoundError:  # its run has just been removed
        return 0

"""`jobkit doctor`: tries what a submission depends on, without starting a job. Start at `examine`.

The checks here apply to every backend. A backend adds its own through `Backend.account_checks`.
With --live, `live` then runs `probe_job` on the scheduler, and `assumptions` judges what it saw.
"""

from __future__ import annotations

import dataclasses
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

from jobkit import system
from jobkit.backends.base import (
    ALLOWED_CLOCK_OFFSET,
    CHECK_PATIENCE,
    Check,
    Outcome,
    Verdict,
    describe_clock_offset,
    seconds_left,
)
from jobkit.client.config.destination import choose_backend
from jobkit.client.config.profiles import profile_name, profile_path
from jobkit.client.config.session import Session
from jobkit.client.submit.submission import new_run
from jobkit.errors import JobkitError, StorageError, UsageError
from jobkit.model.resolved_job import ResolvedJob
from jobkit.storage.api import Storage
from jobkit.units import format_duration

_WORRYING_CLOCK_OFFSET = 120.0


@dataclasses.dataclass(frozen=True)
class Finding:
    """What one check has found."""

    check: str
    verdict: Verdict
    detail: str


def examine(session: Session, backend: str | None, job: ResolvedJob | None) -> Iterator[Finding]:
    """Run the checks one by one, for the job if there is one, and otherwise for the profile alone."""
    return _Doctor(session, choose_backend(backend, session.profile, job), job).findings()


class _Doctor:
    def __init__(self, session: Session, backend: str, job: ResolvedJob | None) -> None:
        self._session, self._settings = session, session.profile.storage
        self._backend = session.backend(backend)
        self._has_job = job is not None
        job = job or ResolvedJob("doctor", ["true"])
        options = self._backend.merge_options(
            session.profile.options.get(backend, {}), job.options.get(backend, {})
        )
        self._run = new_run(session, dataclasses.replace(job, options={backend: options}), backend, "")
        self._clock_offsets: list[float] = []

    def findings(self) -> Iterator[Finding]:
        account = self._backend.account_checks(self._run, self._has_job, self._clock_offsets)
        checks = [
            Check("profile", self._profile),
            Check("keys", self._keys),
            Check("bucket", self._bucket, needs="keys"),
            *account[:1],  # it reads the service's clock
            Check("clock", self._clock, needs="keys"),
            *account[1:],
        ]
        if self._has_job or not account:
            checks.append(Check("job" if self._has_job else "backend", self._job, needs="keys"))
        unusable: set[str] = set()
        for check in checks:
            finding = Finding(check.name, *_outcome(check, unusable))
            if finding.verdict in ("failed", "skipped"):
                unusable.add(check.name)
            yield finding

    def _profile(self) -> Outcome:
        path = profile_path(profile_name(self._session.profile_name))
        if not path.exists():
            return "ok", "None is saved: variables and defaults apply."
        if self._settings.secret_key and system.HAS_MODES and path.stat().st_mode & 0o077:
            return "warning", f"Other users can read its keys. Run: chmod 600 {path}"
        return "ok", str(path)

    def _keys(self) -> Outcome:
        keys = self._backend.own_keys(self._session.bucket)
        if keys is None:
            return "ok", "A folder needs none."
        left = seconds_left(keys)
        if left is None:
            return "ok", "Temporary keys were found." if keys.session_token else "Permanent keys were found."
        if left <= 0:
            return "failed", f"They lapsed {format_duration(-left)} ago. Renew them."
        return "ok", f"They lapse in {format_duration(left)}."

    def _bucket(self) -> Outcome:
        bucket = self._session.bucket
        self._backend.check_bucket(bucket)
        storage = Storage(self._settings, patience=CHECK_PATIENCE)
        name, content = f"doctor-{secrets.token_hex(8)}", secrets.token_bytes(1024)
        url = f"{bucket}/{name}"
        storage.write_bytes(url, content)
        try:
            info = next((info for info in storage.list_folder(bucket)[1] if info.key == name), None)
            if storage.read_bytes(url) != content or info is None:
                raise StorageError(f"{url} was not read and listed as it was written.")
            self._clock_offsets.append(info.modified - time.time())
        except StorageError:
            with suppress(StorageError):
                storage.delete(url)
            raise
        storage.delete(url)
        if storage.stat(url):
            raise StorageError(f"{url} is still there after it was deleted.")
        return "ok", f"Wrote, listed, read and deleted an object in {bucket}."

    def _clock(self) -> Outcome:
        if not self._clock_offsets:
            return "skipped", "No server told its time."
        offset = max(self._clock_offsets, key=abs)
        if abs(offset) < _WORRYING_CLOCK_OFFSET:
            return "ok", "It agrees with the server's."
        how_far = describe_clock_offset(offset)
        detail = f"It is {how_far} the server's, and requests are refused beyond 15 minutes. Set it."
        return "failed" if abs(offset) > ALLOWED_CLOCK_OFFSET else "warning", detail

    def _job(self) -> Outcome:
        try:
            self._backend.check_system()
        except UsageError as error:  # nothing is broken: all other commands work
            return "warning", str(error)
        job = self._run.job
        if not self._has_job:  # the lack of an image would be the fault of our made-up job
            job = dataclasses.replace(job, image="doctor")
        self._backend.check(dataclasses.replace(self._run, job=job))
        return "ok", f"The {self._backend.name} backend finds nothing wrong."


def _outcome(check: Check, unusable: set[str]) -> Outcome:
    if check.needs in unusable:
        return "skipped", f"It needs '{check.needs}'."
    try:
        return check.run()
    except JobkitError as error:
        return "failed", str(error)

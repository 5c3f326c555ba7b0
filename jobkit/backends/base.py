"""The `Backend` interface, and the helpers that the backends share."""

from __future__ import annotations

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

from jobkit.errors import BackendError, UsageError, did_you_mean
from jobkit.model.resolved_job import ResolvedJob
from jobkit.model.run import Run
from jobkit.storage.api import Storage
from jobkit.storage.keys import Keys
from jobkit.storage.location import parse
from jobkit.storage.settings import StorageSettings
from jobkit.units import format_duration

if TYPE_CHECKING:
    from pydantic import BaseModel

Request = dict[str, Any]
Handle = dict[str, Any]
Verdict = Literal["ok", "warning", "failed", "skipped"]
Outcome = tuple[Verdict, str]  # a check's verdict, and its explanation
Result = TypeVar("Result")
Options = TypeVar("Options", bound="BaseModel")

CHECK_PATIENCE = 10.0  # seconds for which one of the doctor's checks waits for a server
ALLOWED_CLOCK_OFFSET = 15 * 60  # servers refuse a signature whose time is further off


class SchedulerState(str, Enum):
    """Where a job stands with its scheduler."""

    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"
    UNKNOWN = "unknown"  # the scheduler cannot be asked, or has not heard of the job


@dataclass(frozen=True)
class BackendStatus:
    """What the scheduler knows. Whether the run succeeded is for the bucket to say."""

    state: SchedulerState
    message: str = ""
    failed: bool = False  # it ended, and the scheduler calls that a failure


@dataclass(frozen=True)
class Payload:
    """What a submission needs besides its request, kept apart so that no request holds a secret."""

    run: Run
    boot_file: Path
    runtime: Callable[[], bytes]  # the archive of in-container modules that the boot file unpacks
    secrets: Mapping[str, str]  # the values of the job's `secrets`, and the key of its nodes
    notify: Callable[[str], None]

    def boot_files(self) -> dict[str, bytes]:
        """Return the files that must lie together in one folder on every node."""
        return {"boot.py": self.boot_file.read_bytes(), "runtime.tar.gz": self.runtime()}


class Check(NamedTuple):
    """One line of `jobkit doctor`. If `run` raises a JobkitError, the check has failed."""

    name: str
    run: Callable[[], Outcome]
    needs: str | None = None  # an earlier check, without which this one is skipped


class Backend(ABC):
    """A scheduler. It starts the boot file on each node, and leaves the rest to the agent."""

    name: ClassVar[str]
    nodes_see_local_files: ClassVar[bool] = False
    installs_pip_requirements: ClassVar[bool] = False  # its users expect that of a code folder's file
    poll_seconds: ClassVar[float] = 5.0  # a follower asks for `status` at most this often

    def __init__(self, storage: Storage, settings: StorageSettings) -> None:
        self.storage = storage
        self.settings = settings

    @classmethod
    @abstractmethod
    def options_model(cls) -> type[BaseModel]:
        """Return the model of `options.<name>` in a job file or profile."""

    @classmethod
    def outdated_options(cls, earlier: Mapping[str, Any], later: Mapping[str, Any]) -> set[str]:
        """Return the keys that go with a choice which `later` changes. Values may be unchecked text."""
        return set()

    def options_for_own_code(self, job: ResolvedJob) -> dict[str, Any]:
        """Return the options that follow from the user's shell, for a job that is no built-in template.

        The profile and the job override them. They are stored with the run, so a resume from another shell is alike.
        """
        return {}

    def merge_options(self, profile: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """Lay a job's own options over those of the profile."""
        # A profile keeps its region with the storage settings.
        outdated = self.outdated_options({"region": self.settings.region, **profile}, own)
        return merge_native(profile, {**dict.fromkeys(outdated), **own})

    def check_system(self) -> None:  # noqa: B027
        """Raise UsageError if no job can be started from this operating system. A dry run does not ask."""

    def check(self, run: Run) -> None:  # noqa: B027
        """Raise UsageError for what cannot work from here, before anything is uploaded or contacted."""

    def shares_bucket(self, run: Run) -> bool:
        """Whether the nodes write to the bucket themselves. A platform may upload for them, in any order."""
        return True

    def has_uploaded(self, worker: Run, trial: str) -> bool:
        """Whether a platform that uploads for the nodes has all files of an ended trial, while its worker goes on."""
        return False

    def image_python(self, run: Run) -> tuple[str | None, str | None]:
        """Return the nodes' Python version and architecture, where known, to fetch `packages` for."""
        return None, None

    def can_wait_for(self, run: Run, earlier: Run) -> bool:
        """Whether the scheduler can hold `run` until `earlier` succeeds, given its handle in `waits_for`."""
        return False

    def node_variables(self, payload: Payload) -> dict[str, str]:
        """Return the job's secrets and the nodes' way to the bucket. No request may hold these."""
        plain, secret = self.settings.environment(storage_schemes(payload.run))
        return {**plain, **secret, **payload.secrets}

    @abstractmethod
    def render(self, run: Run) -> Request:
        """Build the request as JSON data, with `native` merged in last. It is pure: `--dry-run` prints it."""

    @abstractmethod
    def submit(self, request: Request, payload: Payload) -> Handle:
        """Send the request. Sending it again for the same submission must not start a twin."""

    @abstractmethod
    def status(self, run: Run) -> BackendStatus:
        """Ask the scheduler about the job. The handle is empty if the submitter died before recording one."""

    @abstractmethod
    def logs(self, run: Run) -> str:
        """Return the scheduler's own log and events, which explain failures before the agent starts."""

    @abstractmethod
    def cancel(self, run: Run) -> None:
        """Stop the job, whatever its state."""

    def clean_up(self, run: Run) -> None:  # noqa: B027
        """Remove what `submit` made. Called, perhaps more than once, by what waits for, cancels or resumes a run."""

    # The rest serves `jobkit doctor`, `login`, `flavors` and `engines`, where the scheduler is a cloud service.

    def own_keys(self, bucket: str) -> Keys | None:
        """Return the keys that this machine submits with, or None if it needs none."""
        location = parse(bucket)
        return None if location.is_local else self.settings.access(location.scheme).keys

    def check_bucket(self, bucket: str) -> None:  # noqa: B027
        """Raise UsageError if no job of this backend could use the bucket."""

    def account_checks(self, run: Run, has_job: bool, clock_offsets: list[float]) -> list[Check]:
        """Return the doctor's checks of the account. Without `has_job`, `run` holds only the profile's options.

        The first check contacts the service, and adds how far its clock is ahead to `clock_offsets`.
        """
        return []

    def fit_probe(self, job: ResolvedJob, keeps_flavor: bool) -> ResolvedJob:
        """Adapt the job of `jobkit doctor --live`, so that it costs least and can observe most."""
        return job

    @classmethod
    def apply_login(cls, profile: dict[str, Any], given: Mapping[str, str]) -> dict[str, Any]:
        """Return a profile's unchecked values with this backend's part of the login flags applied."""
        return profile

    @classmethod  # noqa: B027
    def check_login(
        cls, options: Mapping[str, Any], settings: StorageSettings, given: Mapping[str, str], is_default: bool
    ) -> None:
        """Raise UsageError if the profile that a login is about to save does not lead to the service."""

    def flavors(self, options: Mapping[str, Any]) -> Sequence[Any]:
        """List the machine types that the account offers, as dataclasses."""
        return []

    def engines(self, options: Mapping[str, Any]) -> Sequence[Any]:
        """List the preset images that the account offers, as dataclasses."""
        return []


def submission_name(run: Run) -> str:
    """Return a name that no other submission has, by which a job is found if a reply is lost."""
    return f"{run.id}-{run.submission.token[:6]}"


def merge_native(request: Mapping[str, Any], native: Mapping[str, Any]) -> Request:
    """Lay `native` over a request: mappings merge by key, null removes a key, and the rest replaces."""
    merged = copy.deepcopy(dict(request))
    for key, value in native.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = merge_native(merged[key], value)
        else:
            merged[key] = copy.deepcopy(value)
    return merged


def storage_schemes(run: Run) -> set[str]:
    """Return the kinds of bucket that the run's nodes must reach."""
    urls = [run.url, *run.job.data_urls]
    return {scheme for scheme in ("obs", "s3") if any(url.startswith(f"{scheme}://") for url in urls)}


def read_options(model: type[Options], backend: str, run: Run) -> Options:
    """Check and return a run's options for a backend. A profile's values in them are still unchecked."""
    from pydantic import ValidationError  # slow to import, and a local run's status does not need it

    try:
        return model.model_validate(run.job.options.get(backend, {}))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ["options", backend, *first["loc"]]))
        if first["type"] == "extra_forbidden":
            problem = f"unknown key.{did_you_mean(str(first['loc'][-1]), model.model_fields)}"
        else:
            problem = first["msg"].removeprefix("Value error, ").rstrip(".") + "."
        raise UsageError(f"{key}: {problem} Check the profile and the job file.") from None


def local_paths(run: Run) -> list[str]:
    """Return the files and folders, outside any bucket service, that the run's nodes must see."""
    urls = [run.paths.bucket, *run.job.data_urls]
    return [url.removeprefix("file://") for url in dict.fromkeys(urls) if url.startswith(("file://", "/"))]


def without_blanks(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested mappings without their nulls, empty lists and empty sections."""
    pruned = {
        key: without_blanks(value) if isinstance(value, Mapping) else value for key, value in section.items()
    }
    return {key: value for key, value in pruned.items() if value not in (None, {}, [])}


def seconds_left(keys: Keys) -> float | None:
    """Return how long temporary keys still last, or None if their source does not say."""
    try:
        moment = datetime.fromisoformat(keys.expires.replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() - time.time()


def describe_clock_offset(server_lead: float) -> str:
    """Say how this machine's clock stands to a server's, as in "20m behind"."""
    return f"{format_duration(abs(server_lead))} {'behind' if server_lead > 0 else 'ahead of'}"


def with_retries(
    action: Callable[[], Result],
    pauses: Iterable[float],
    is_transient: Callable[[BackendError], bool],
    on_retry: Callable[[BackendError], None] = lambda error: None,
) -> Result:
    """Call `action`, and call it again after each of the pauses for as long as its error is transient."""
    remaining = iter(pauses)
    while True:
        try:
            return action()
        except BackendError as error:
            pause = next(remaining, None) if is_transient(error) else None
            if pause is None:
                raise
            on_retry(error)
        time.sleep(pause)

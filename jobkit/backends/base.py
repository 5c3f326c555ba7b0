"""What every backend provides. A backend starts the boot file on each node, and nothing more."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from jobkit.run import Run
from jobkit.storage.api import Storage
from jobkit.storage.settings import StorageSettings

if TYPE_CHECKING:
    from pydantic import BaseModel

Request = dict[str, Any]
Handle = dict[str, Any]


@dataclass(frozen=True)
class BackendStatus:
    """What the scheduler knows. Whether the run succeeded is for the bucket to say."""

    state: Literal["queued", "running", "ended", "unknown"]
    message: str = ""
    failed: bool = False  # it ended, and the scheduler calls that a failure


@dataclass(frozen=True)
class Payload:
    """What a submission needs besides its request, kept apart so that no request holds a secret."""

    run: Run
    boot_file: Path
    runtime: Callable[[], bytes]  # the archive of in-container modules that the boot file unpacks
    secrets: Mapping[str, str]  # the values of the job's `secrets`
    notify: Callable[[str], None]

    def boot_files(self) -> dict[str, bytes]:
        """What must lie together in one folder on every node."""
        return {"boot.py": self.boot_file.read_bytes(), "runtime.tar.gz": self.runtime()}


class Backend(ABC):
    name: ClassVar[str]
    nodes_see_local_files: ClassVar[bool] = False
    poll_seconds: ClassVar[float] = 5.0  # a follower asks for `status` at most this often

    def __init__(self, storage: Storage, settings: StorageSettings) -> None:
        self.storage = storage
        self.settings = settings

    @classmethod
    @abstractmethod
    def options_model(cls) -> type[BaseModel]:
        """The keys of `options.<name>` in a job file or profile."""

    @classmethod
    def outdated_options(cls, earlier: Mapping[str, Any], later: Mapping[str, Any]) -> set[str]:
        """The keys that go with a choice in `earlier` which `later` changes. Values may be unchecked text."""
        return set()

    def merge_options(self, profile: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """A job's own options, over those of the profile."""
        # A profile keeps its region with the storage settings.
        outdated = self.outdated_options({"region": self.settings.region, **profile}, own)
        return merge_native(profile, {**dict.fromkeys(outdated), **own})

    def check(self, run: Run) -> None:  # noqa: B027
        """Raise UsageError for what cannot work from here, before anything is uploaded or contacted."""

    def shares_bucket(self, run: Run) -> bool:
        """False where the platform uploads for the nodes, late and in any order."""
        return True

    def image_python(self, run: Run) -> tuple[str | None, str | None]:
        """The nodes' Python version and architecture, where known: `packages` are fetched for them."""
        return None, None

    def can_wait_for(self, run: Run, earlier: Run) -> bool:
        """Whether the scheduler can hold `run` until `earlier` succeeds, given its handle in `waits_for`."""
        return False

    def node_variables(self, payload: Payload) -> dict[str, str]:
        """How the nodes reach the bucket, and the job's secrets. For `submit` alone: no request may hold them."""
        plain, secret = self.settings.environment(storage_schemes(payload.run))
        return {**plain, **secret, **payload.secrets}

    @abstractmethod
    def render(self, run: Run) -> Request:
        """The request as JSON data, with `native` merged in last. Pure: `--dry-run` prints it."""

    @abstractmethod
    def submit(self, request: Request, payload: Payload) -> Handle:
        """Send the request. Sending it again for the same submission must not start a twin."""

    @abstractmethod
    def status(self, run: Run) -> BackendStatus:
        """Ask the scheduler. The handle is empty if the submitter died before it could record one."""

    @abstractmethod
    def logs(self, run: Run) -> str:
        """The scheduler's own log and events, which explain failures before the agent starts."""

    @abstractmethod
    def cancel(self, run: Run) -> None:
        """Stop the job, whatever its state."""

    def clean_up(self, run: Run) -> None:  # noqa: B027
        """Remove what `submit` made. Called, perhaps more than once, when a run is seen to have ended."""


def submission_name(run: Run) -> str:
    """A name for the scheduler that no other submission has, so that a lost reply can be looked up."""
    return f"{run.id}-{run.submission.token[:6]}"


def merge_native(request: Mapping[str, Any], native: Mapping[str, Any]) -> Request:
    """Mappings merge by key, null removes a key, and anything else replaces."""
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
    """The kinds of bucket that the run's nodes must reach."""
    urls = [run.url, *run.job.data_urls]
    return {scheme for scheme in ("obs", "s3") if any(url.startswith(f"{scheme}://") for url in urls)}

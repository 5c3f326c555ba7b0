"""Fetches `hf://` inputs into the Hugging Face cache, from which they also work offline."""

from __future__ import annotations

import glob
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobkit.errors import StorageError, UsageError

_URL = re.compile(
    r"hf://(?P<dataset>datasets/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_OPEN_FILE = re.compile(r"\.git|README|LICEN[CS]E")


@dataclass(frozen=True)
class HubAddress:
    """The parts of an `hf://` URL."""

    repo: str
    repo_type: str
    revision: str | None
    path: str  # empty for the whole repository


def parse_hub_url(url: str) -> HubAddress:
    """Split an `hf://` URL, or refuse a malformed one."""
    match = _URL.fullmatch(url)
    if not match or ".." in url.split("/"):
        raise UsageError(f"'{url}' is not of the form hf://[datasets/]ORG/REPO[@REVISION][/PATH].")
    kind = "dataset" if match["dataset"] else "model"
    return HubAddress(match["repo"], kind, match["revision"], match["path"] or "")


def fetch(url: str, on_bytes: Callable[[int, int], None]) -> Path:
    """Return the cached file or folder. `on_bytes` gets the bytes done and the total."""
    address = parse_hub_url(url)
    with _explaining_errors(url, address):
        path = _download(address, tqdm_class=_progress_bar(on_bytes))
    if not path.exists():
        raise _no_such_path(url, address)
    return path


def check(url: str) -> None:
    """Raise what `fetch` would for a wrong name, missing rights or a hub out of reach. It downloads nothing."""
    from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.hf_api import RepoFile

    address = parse_hub_url(url)
    where: dict[str, Any] = {"repo_type": address.repo_type, "revision": address.revision}
    folder = address.path.rstrip("/")
    with _explaining_errors(url, address):
        with suppress(errors.LocalEntryNotFoundError):
            if _download(address, local_files_only=True).exists():
                return
        if folder and folder == address.path:
            with suppress(errors.EntryNotFoundError):  # it may be a folder
                get_hf_file_metadata(hf_hub_url(address.repo, folder, **where))
                return
        with suppress(errors.EntryNotFoundError):
            for entry in HfApi().list_repo_tree(address.repo, folder or None, recursive=True, **where):
                # A gated repository shows its names, and may give out its card and licence.
                if isinstance(entry, RepoFile) and (folder or not _OPEN_FILE.match(entry.path)):
                    get_hf_file_metadata(hf_hub_url(address.repo, entry.path, **where))
                    return
    if folder:
        raise _no_such_path(url, address)


def _no_such_path(url: str, address: HubAddress) -> UsageError:
    return UsageError(f"{url}: '{address.repo}' has no file or folder '{address.path}'.")


@contextmanager
def _explaining_errors(url: str, address: HubAddress) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise UsageError(f"{url} is gated. Accept its terms on the hub, and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{url}: the hub has no {address.repo_type} '{address.repo}'. Check the name; if it is private, "
            "set HF_TOKEN. A dataset is written hf://datasets/ORG/REPO."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(
            f"{url}: '{address.repo}' has no revision '{address.revision}'. Check the name after the @."
        ) from error
    except Exception as error:  # the HTTP library and its errors differ between the hub's releases
        response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
        if getattr(response, "status_code", None) == 404:  # a mirror does not say what is missing
            raise UsageError(
                f"{url} was not found. Check the name, and end a folder's with a slash."
            ) from error
        reason = str(error.__cause__ or error).strip().split("\n")[0]
        raise StorageError(
            f"Cannot download {url}, and it is not in the cache ({reason}). Set HF_ENDPOINT to a mirror, "
            "or download it elsewhere and give its path as the input."
        ) from error


def _download(address: HubAddress, **options: Any) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    common: dict[str, Any] = {"repo_type": address.repo_type, "revision": address.revision, **options}
    path = address.path.rstrip("/")
    if path and path == address.path:
        try:
            return Path(hf_hub_download(address.repo, path, **common))
        except errors.LocalEntryNotFoundError:
            raise
        except errors.EntryNotFoundError:
            pass  # it may be a folder
    patterns = [f"{glob.escape(path)}/*"] if path else None
    return Path(snapshot_download(address.repo, allow_patterns=patterns, **common), path)


def _progress_bar(on_bytes: Callable[[int, int], None]) -> Any:
    """A tqdm class that reports instead of drawing."""
    from huggingface_hub.utils.tqdm import tqdm

    furthest = 0

    def report(done: int, total: int) -> None:
        nonlocal furthest  # a repository has several bars at once
        if done >= furthest:
            furthest = done
            on_bytes(done, total)

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **{**keywords, "file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def display(self, *arguments: Any, **keywords: Any) -> None:
            if self.unit == "B":
                report(int(self.n), int(self.total or 0))

    return Bar

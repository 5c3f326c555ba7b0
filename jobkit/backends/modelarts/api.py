"""The calls of the training-job API, and how to create a job exactly once with them."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from jobkit.backends.modelarts.catalog import Engine, Flavor, read_engine, read_flavor
from jobkit.backends.modelarts.transport import (
    DUPLICATE_NAME,
    NO_LOG,
    Document,
    RefusedError,
    Transport,
    UncertainError,
)
from jobkit.errors import BackendError

_JOBS_IN_A_PAGE = 50
_EVENTS_IN_A_PAGE = 100
_MOST_EVENTS = 2000
_NO_SUCH_ROUTE = (404, 405)  # as on older installs

_SENDS = 3
_SHARE_OF_PATIENCE = 0.25  # for a job to show up in the list


class Api(Transport):
    """The calls that jobkit makes of one account."""

    def create(self, body: Document) -> Document:
        """Create a job. The request is repeated only if it certainly had no effect: see `submit_once`."""
        return self._call("create the job", "create_training_job", "metadata", body=body)

    def job(self, job_id: str) -> Document:
        """Return a job's details."""
        return self._call("show the job", "show_training_job_details", "status", training_job_id=job_id)

    def stop(self, job_id: str) -> None:
        """Stop a job that is under way."""
        body = {"action_type": "terminate"}
        self._call("stop the job", "stop_training_job", "status", training_job_id=job_id, body=body)

    def jobs(self, filters: Sequence[Document] = ()) -> Iterator[Document]:
        """List the workspace's jobs, newest first."""
        return _paged(lambda offset: self._search(offset, filters), _JOBS_IN_A_PAGE, _id)

    def named(self, name: str) -> list[Document]:
        """List the jobs of exactly this name, oldest first."""
        like = self.jobs([{"key": "name", "operator": "like", "value": [name]}])
        return [job for job in like if job["metadata"].get("name") == name][::-1]

    def name_is_taken(self, name: str) -> bool:
        """Ask whether a job has this name. The answer may know of a job that is not listed yet."""
        fields = {"job_name": name, "workspace_id": self.connection.workspace}
        try:
            reply = self._call("check a name", "validate_training_job_name", None, **fields)
        except RefusedError as error:
            # Throttling or a lapsed key says nothing of the name, and must not pass for "free".
            if error.code != DUPLICATE_NAME and error.status not in _NO_SUCH_ROUTE:
                raise
            return error.code == DUPLICATE_NAME
        return bool(reply.get("is_duplicate"))

    def events(self, job_id: str) -> list[Document]:
        """List a job's events, oldest first. Of thousands, only the last are returned."""

        def page(offset: int) -> list[Document]:
            fields = {"offset": offset, "limit": _EVENTS_IN_A_PAGE, "order": "desc", "x_language": "en-us"}
            reply = self._call(
                "list events", "list_training_job_events", None, training_job_id=job_id, **fields
            )
            return list(reply.get("events") or [])

        return [*itertools.islice(_paged(page, _EVENTS_IN_A_PAGE, json.dumps), _MOST_EVENTS)][::-1]

    def log(self, job_id: str, task: str, whole: bool) -> str:
        """Return the last 5 MB of one node's log, or with `whole` all of it where that can be had."""
        try:
            fields = {"training_job_id": job_id, "task_id": task}
            preview = self._call("show the log", "show_training_job_logs_preview", None, **fields)
        except RefusedError as error:
            if error.code not in NO_LOG:
                raise
            return f"({error})\n"
        content = str(preview.get("content") or "")
        missing = int(preview.get("full_size") or 0) - int(preview.get("current_size") or 0)
        if missing <= 0 or not whole:
            return content
        return self._whole_log(job_id, task) or f"(The first {missing:,} bytes are not available.)\n{content}"

    def flavors(self) -> list[Flavor]:
        """List the machine types of the public pool."""
        reply = self._call("list flavors", "show_training_job_flavors", "flavors")
        return [read_flavor(item) for item in reply["flavors"] or []]

    def engines(self) -> list[Engine]:
        """List the preset images."""
        reply = self._call("list engines", "show_training_job_engines", "items")
        return [read_engine(item) for item in reply["items"] or []]

    def _search(self, offset: int, filters: Sequence[Document]) -> list[Document]:
        body = {
            "offset": offset,
            "limit": _JOBS_IN_A_PAGE,
            "sort_by": "create_time",
            "order": "desc",
            "workspace_id": self.connection.workspace,
            **({"filters": list(filters)} if filters else {}),
        }
        return list(self._call("list jobs", "list_training_jobs", "total", body=body).get("items") or [])

    def _whole_log(self, job_id: str, task: str) -> str | None:
        import requests

        # The SDK has no method for this.
        path = f"/v2/{self.project_id()}/training-jobs/{job_id}/tasks/{task}/logs/url"
        with suppress(BackendError, requests.RequestException):
            link = self._repeat(
                "link to the log", lambda client: client.do_http_request("GET", path), "obs_url", True
            )
            reply = requests.get(link["obs_url"], verify=self.connection.ca_file or True, timeout=60)
            reply.raise_for_status()
            return reply.content.decode("utf-8", "replace")
        return None


def _paged(
    fetch: Callable[[int], list[Document]], size: int, identity: Callable[[Document], str]
) -> Iterator[Document]:
    """Yield the items of all pages. `offset` counts pages on some installs and items on others."""
    seen: set[str] = set()
    counts_items, page = False, 0
    while True:
        items = fetch(page * size if counts_items else page)
        fresh = [item for item in items if identity(item) not in seen]
        seen.update(map(identity, fresh))
        yield from fresh
        if page == 1 and not counts_items and len(items) - len(fresh) > size // 2:
            counts_items = True  # the second page repeats most of the first
        elif len(items) < size or not fresh:
            return
        else:
            page += 1


def submit_once(api: Api, name: str, make_body: Callable[[], Document], notify: Callable[[str], None]) -> str:
    """Create a job exactly once and return its id. The name stands in for the token that the API lacks."""
    existing = api.named(name)
    if existing:
        return _id(existing[0])
    body = make_body()
    for sent in range(1, _SENDS + 1):
        try:
            created = api.create(body)
        except (UncertainError, RefusedError) as error:
            duplicate = isinstance(error, RefusedError) and error.code == DUPLICATE_NAME
            if isinstance(error, RefusedError) and not duplicate:
                raise
            notify(f"{error} jobkit is checking whether the job was made.")
            found = _wait_until_listed(api, name, error, known_to_exist=duplicate)
            if found:
                return _stop_twins(api, found, notify)
            last_error = error
        else:
            return (
                _id(created)
                if sent == 1
                else _stop_twins(api, [created, *_jobs_if_reachable(api, name)], notify)
            )
    raise BackendError(f"{last_error} No job named {name} has appeared.") from last_error


def _wait_until_listed(api: Api, name: str, cause: BackendError, known_to_exist: bool) -> list[Document]:
    """Return the jobs of this name, or none if the list and the name check agree, after a wait, on that."""
    began = time.monotonic()
    try:
        while True:
            waited = time.monotonic() - began
            found = api.named(name)
            if found:
                return found
            if waited >= api.patience * _SHARE_OF_PATIENCE and not (
                known_to_exist or api.name_is_taken(name)
            ):
                return []
            if waited >= api.patience:
                raise BackendError("Its name is taken, but it is not listed yet.")
            time.sleep(min(2.0, max(0.1, waited / 2)))
    except BackendError as error:
        raise BackendError(
            f"{cause} The job {name} may exist, so it was not sent again: `jobkit status` finds it if so. {error}"
        ) from error


def _jobs_if_reachable(api: Api, name: str) -> list[Document]:
    with suppress(BackendError):  # the job that we know of stands
        return api.named(name)
    return []


def _stop_twins(api: Api, jobs: list[Document], notify: Callable[[str], None]) -> str:
    """Keep the oldest job, which may be at work. Some installs list late and let two jobs share a name."""
    by_age = sorted(jobs, key=lambda job: job["metadata"].get("create_time") or float("inf"))
    first, *twins = dict.fromkeys(map(_id, by_age))
    for twin in twins:
        notify(f"ModelArts made the job twice: stopping {twin}.")
        try:
            api.stop(twin)
        except BackendError as error:  # the first job stands, and its id must be recorded
            notify(f"{error} Unless {twin} has ended, stop it in the console: it is billed too.")
    return first


def _id(job: Document) -> str:
    return str(job["metadata"]["id"])

"""What the drivers of S3-like stores share: paging, the store's clock, and the meaning of an answer's headers."""

from __future__ import annotations

import builtins
import contextlib
import os
import socket
import time
from abc import abstractmethod
from typing import Iterator, Mapping, NamedTuple

from jobkit.errors import ChangedError, NotFoundError, StorageError
from jobkit.storage.digest import from_metadata
from jobkit.storage.disk import discard
from jobkit.storage.faults import DeniedError, RefusedError, TransientError, http_error, parse_http_date
from jobkit.storage.settings import Access
from jobkit.storage.store import Body, Head, ObjectInfo, Store

METADATA = "x-amz-meta-"

_WORTH_CORRECTING = 120.0  # stores refuse a signature that is 15 minutes off, and some are stricter
_clock_leads: dict[str, float] = {}  # by endpoint: how far its clock is ahead of this machine's


class Page(NamedTuple):
    """One page of a listing. Keys and folders are relative to the prefix; `marker` is a whole key."""

    objects: list[ObjectInfo]
    folders: list[str]
    truncated: bool
    marker: str = ""


class RemoteBody(Body):
    """An answer to a read, with its headers in lower case."""

    headers: Mapping[str, str]


class RemoteStore(Store):
    """The base of the drivers for S3-like stores. A subclass only sends the single requests."""

    copies_parts = True

    def __init__(self, access: Access, scheme: str, bucket: str) -> None:
        self.root = f"{scheme}://{bucket}/"
        self._access, self._bucket = access, bucket
        self._reached = False

    @property
    def clock_lead(self) -> float:
        """How far the store's clock is ahead of ours. It is 0 until the store has refused a request."""
        return _clock_leads.get(self._access.endpoint, 0.0)

    def now(self) -> float:
        return time.time() + self.clock_lead

    def list(self, prefix: str, start_after: str = "") -> Iterator[ObjectInfo]:
        for page in self._pages(prefix, start_after and prefix + start_after, ""):
            yield from page.objects

    def list_level(self, prefix: str) -> Iterator[ObjectInfo | str]:
        for page in self._pages(prefix, "", "/"):
            yield from page.objects
            yield from (folder[:-1] for folder in page.folders)

    def head(self, key: str) -> Head | None:
        try:
            try:
                headers = self._head(key)
            except RefusedError:
                with contextlib.suppress(ChangedError):  # the object is empty
                    self._read(key, "0-0", None).close()  # the answer to a HEAD has no room for its reason
                headers = self._head(key)  # another thread may have corrected the clock meanwhile
        except NotFoundError:
            return None
        try:
            size, modified = int(headers["content-length"]), parse_http_date(headers["last-modified"])
        except (KeyError, ValueError):
            raise self._incomplete(key) from None
        version = self._version(key, headers.get("etag"))
        return Head(ObjectInfo(key, size, version, modified), from_metadata(headers, METADATA))

    def get(self, key: str, start: int = 0, length: int | None = None, version: str | None = None) -> Body:
        span = f"{start}-{'' if length is None else start + length - 1}" if start or length else ""
        try:
            body = self._read(key, span, version and f'"{version}"')
        except ChangedError:
            head = self.head(key) if span else None
            if head is None or start < head.info.size:
                raise
            return _NothingLeft(head)
        try:
            self._describe(body, key, start)
        except BaseException:
            body.close()
            raise
        return body

    def list_uploads(self, prefix: str) -> Iterator[tuple[str, str]]:
        found = False
        # MinIO answers only for a whole key, or for the whole bucket.
        for asked in dict.fromkeys((prefix, "")):
            after, truncated = ("", ""), not found
            while truncated:
                try:
                    uploads, truncated = self._uploads(asked, after)
                except RefusedError:
                    if asked == prefix:
                        raise
                    return  # the keys may be confined to our prefix
                if not uploads:
                    break
                found, after = True, uploads[-1]
                yield from (upload for upload in uploads if upload[0].startswith(prefix))

    @abstractmethod
    def _uploads(self, prefix: str, after: tuple[str, str]) -> tuple[builtins.list[tuple[str, str]], bool]:
        """Return one page of unfinished uploads, and whether there are more."""

    @abstractmethod
    def _head(self, key: str) -> Mapping[str, str]:
        """Return an object's headers, with their names in lower case."""

    @abstractmethod
    def _get(self, key: str, span: str, etag: str | None) -> RemoteBody:
        """Start reading an object. `span` is a range such as "0-99", or empty for all of it."""

    @abstractmethod
    def _page(self, prefix: str, marker: str, delimiter: str) -> Page:
        """Return one page of a version 1 listing, which every store has."""

    def _pages(self, prefix: str, marker: str, delimiter: str) -> Iterator[Page]:
        while True:
            page = self._page(prefix, marker, delimiter)
            yield page
            if not page.truncated:
                return
            marker = self._next_marker(page, prefix, marker)

    def _read(self, key: str, span: str, etag: str | None) -> RemoteBody:
        try:
            return self._get(key, span, etag)
        except DeniedError:
            if self._is_absent(key):
                raise NotFoundError(f"{self.root}{key} does not exist.") from None
            raise

    def _is_absent(self, key: str) -> bool:
        """Say whether listings show that there is no such object.

        Keys that are limited to `team/*` are denied the name `team` itself, and on AWS every missing object.
        """
        with contextlib.suppress(DeniedError):
            try:
                page = self._page(key, "", "/")
            except TransientError:
                # MinIO hangs up after such a denial, and would again if the read were repeated.
                page = self._page(key, "", "/")
            return all(info.key for info in page.objects)
        with contextlib.suppress(DeniedError):
            self._page(key + "/", "", "/")
            return True  # it is the folder at which the keys' rights begin
        return False

    def _next_marker(self, page: Page, prefix: str, marker: str) -> str:
        last = [info.key for info in page.objects[-1:]] + page.folders[-1:]
        following = page.marker or (prefix + max(last) if last else marker)
        if following == marker:
            raise StorageError(f"{self.root}{prefix}: the store says there are more keys, but lists none.")
        return following

    def _describe(self, body: RemoteBody, key: str, start: int) -> None:
        headers = body.headers
        body.version, body.digest = self._version(key, headers.get("etag")), from_metadata(headers, METADATA)
        span = headers.get("content-range")
        if not (span.startswith(f"bytes {start}-") if span else start == 0):
            raise StorageError(
                f"{self.root}{key}: the store, or a proxy before it, ignores byte ranges. "
                "Reach the store without that proxy (no_proxy)."
            )
        size = span.rpartition("/")[2] if span else headers.get("content-length", "")
        if size.isdigit():
            body.size = int(size)
            return
        head = self.head(key)  # a proxy has dropped the length
        if head is None or head.info.version != body.version:
            raise TransientError(f"{self.root}{key} was replaced while its size was asked for.")
        body.size = head.info.size

    def _version(self, key: str, etag: str | None) -> str:
        if not etag:
            raise self._incomplete(key)
        return version_of(etag)

    def _answer_error(
        self, key: str, status: int, code: str, message: str, headers: Mapping[str, str]
    ) -> StorageError:
        """Make the error for an answer. A refusal from a store with another time sets the time to sign with."""
        with contextlib.suppress(KeyError, ValueError):
            lead = parse_http_date(headers["date"]) - time.time()
            if status in (400, 403) and abs(lead - self.clock_lead) > _WORTH_CORRECTING:
                _clock_leads[self._access.endpoint] = lead
                return TransientError(f"{self.root}{key}: this machine's clock differs from the store's.")
        return http_error(self.root + key, status, code, message)

    def _incomplete(self, key: str) -> TransientError:
        """Make the error for missing headers. An SDK does not notice a connection that is cut among them."""
        return TransientError(f"{self.root}{key}: the answer from {self._access.endpoint} lacks its headers.")

    def _not_a_store(self) -> StorageError:
        return StorageError(
            f"{self._access.endpoint} does not answer as an object store. Check the endpoint."
        )

    def _network_error(self, key: str, error: BaseException) -> StorageError:
        """Make the error for a request that got no answer. It goes by the text, since SDKs wrap the cause."""
        where, text = f"{self.root}{key}", str(error) or type(error).__name__
        endpoint = self._access.endpoint
        if isinstance(error, UnicodeError):
            return StorageError(f"{os.fsencode(where)!r} is not UTF-8, as a key must be. Rename the file.")
        if "mismatch, certificate" in text or "doesn't match" in text:
            dotted = "." in self._bucket and self._access.is_virtual(self._bucket)
            advice = (
                "No certificate covers a bucket's name with a dot. Use JOBKIT_STORAGE_DRIVER=direct, "
                "which checks that of the endpoint itself, or a bucket without dots."
                if dotted
                else "It is for another host. Check the endpoint and the addressing."
            )
            return StorageError(f"{where}: the certificate of {endpoint} is not trusted ({text}). {advice}")
        if "CERTIFICATE_VERIFY_FAILED" in text:
            return StorageError(
                f"{where}: the certificate of {endpoint} is not trusted ({text}). "
                "For a private CA, set the profile's ca_file or JOBKIT_CA_FILE."
            )
        if "WRONG_VERSION_NUMBER" in text and not self._reached:
            return StorageError(f"{where}: {endpoint} does not speak TLS. Is it an http:// endpoint?")
        unknown = isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME
        if isinstance(error, PermissionError) or (unknown and not self._reached):
            return StorageError(f"{where}: cannot reach {endpoint} ({text}). Check the endpoint and proxy.")
        if isinstance(error, (socket.timeout, BlockingIOError)):
            text = "timed out"
        return TransientError(f"{where}: no answer from {endpoint} ({text}).")


class _NothingLeft(Body):
    """The answer for a range that starts at or past the end."""

    def __init__(self, head: Head) -> None:
        self.size, self.version, self.digest = head.info.size, head.info.version, head.digest

    def read(self, limit: int) -> bytes:
        return b""

    def close(self) -> None:
        pass


def version_of(etag: str | None) -> str:
    """Return the version that an ETag stands for."""
    return (etag or "").strip('"')


def ca_path(access: Access) -> str | None:
    """Return the private CA as a file, which is the only form that SDKs take."""
    if not access.ca_pem:
        return access.ca_file
    import atexit
    import tempfile

    with tempfile.NamedTemporaryFile("w", suffix=".pem", delete=False) as file:
        file.write(access.ca_pem)
    owner = os.getpid()
    atexit.register(lambda: discard(file.name) if os.getpid() == owner else None)
    return file.name

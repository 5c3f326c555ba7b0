"""S3 and OBS with the standard library alone."""

from __future__ import annotations

import hashlib
import re
from typing import Iterator, Mapping, Sequence

from jobkit import __version__
from jobkit.errors import StorageError, UsageError
from jobkit.storage.digest import Digest, to_metadata
from jobkit.storage.drivers import protocol
from jobkit.storage.drivers.connection import Connection, Connections, proxy_for, tls_context
from jobkit.storage.drivers.protocol import EMPTY, UNSIGNED, Signer, encode_path, encode_query
from jobkit.storage.drivers.remote import Page, RemoteBody, RemoteStore
from jobkit.storage.faults import NoKeysError, RefusedError, TransientError
from jobkit.storage.keys import NO_KEYS
from jobkit.storage.settings import Access, no_keys_message
from jobkit.storage.store import Data

_NONE: Mapping[str, str] = {}
_is_region = re.compile("[A-Za-z0-9_-]+").fullmatch
_ASSEMBLY_TIMEOUTS = 10  # joining the parts of a large object can keep a store silent for minutes


class DirectStore(RemoteStore):
    """A bucket reached by requests that jobkit signs and sends itself."""

    def __init__(self, access: Access, scheme: str, bucket: str, timeout: float) -> None:
        super().__init__(access, scheme, bucket)
        self._timeout = timeout
        self._lists_v2 = True
        self._route = _Route(access, bucket, timeout)

    def put(self, key: str, data: Data, digest: Digest) -> str:
        # The signed SHA-256 makes the store itself refuse bytes that were damaged on the way.
        sent = self._send("PUT", key, data=data, payload=digest.sha256, metadata=to_metadata(digest))
        return self._version(key, sent.finish().headers.get("etag"))

    def delete(self, key: str) -> None:
        self._send("DELETE", key).finish()

    def begin_upload(self, key: str, digest: Digest) -> str:
        answer = self._send("POST", key, {"uploads": ""}, metadata=to_metadata(digest)).finish()
        upload = protocol.field(answer.document, "UploadId")
        if not upload:
            raise self._not_a_store()
        return upload

    def put_part(self, key: str, upload: str, number: int, offset: int, data: Data) -> str:
        query = {"partNumber": str(number), "uploadId": upload}
        answer = self._send("PUT", key, query, data, UNSIGNED).finish()
        return self._version(key, answer.headers.get("etag"))

    def copy_part(self, key: str, upload: str, number: int, source: str, start: int, length: int) -> str:
        copy = [
            ("x-amz-copy-source", encode_path(f"/{self._bucket}/{source}")),
            ("x-amz-copy-source-range", f"bytes={start}-{start + length - 1}"),
        ]
        answer = self._send("PUT", key, {"partNumber": str(number), "uploadId": upload}, copy=copy).finish()
        return self._version(key, protocol.field(answer.document, "ETag"))  # the status 200 proves nothing

    def complete_upload(self, key: str, upload: str, tags: tuple[str, ...]) -> None:
        parts = protocol.completion(tags)
        sent = self._send("POST", key, {"uploadId": upload}, parts, hashlib.sha256(parts).hexdigest())
        document = sent.finish(self._timeout * _ASSEMBLY_TIMEOUTS).document
        if b"</CompleteMultipartUploadResult>" not in document:  # the 200 is sent before the work is done
            raise TransientError(f"{self.root}{key}: the store did not finish joining the parts.")

    def abort_upload(self, key: str, upload: str) -> None:
        self._send("DELETE", key, {"uploadId": upload}).finish()

    def _uploads(self, prefix: str, after: tuple[str, str]) -> tuple[list[tuple[str, str]], bool]:
        query = {"prefix": prefix, "key-marker": after[0], "upload-id-marker": after[1]}
        document = self._send("GET", "", {"uploads": "", **_present(query)}).finish().document
        try:
            root = protocol.parse(document, "ListMultipartUploadsResult")
        except ValueError:
            raise self._not_a_store() from None
        uploads = [(item.findtext("Key"), item.findtext("UploadId")) for item in root.findall("Upload")]
        return uploads, root.findtext("IsTruncated") == "true"

    def _head(self, key: str) -> Mapping[str, str]:
        return self._send("HEAD", key).finish().headers

    def _get(self, key: str, span: str, etag: str | None) -> RemoteBody:
        extra = (f"Range: bytes={span}\r\n" if span else "") + (f"If-Match: {etag}\r\n" if etag else "")
        return self._send("GET", key, extra=extra).begin()

    def _page(self, prefix: str, marker: str, delimiter: str) -> Page:
        query = {"prefix": prefix, "marker": marker, "delimiter": delimiter, "encoding-type": "url"}
        return self._parse(self._send("GET", "", _present(query)).finish().document, prefix)

    def _pages(self, prefix: str, marker: str, delimiter: str) -> Iterator[Page]:
        def ask(name: str, value: str) -> _Exchange:
            query = {"list-type": "2", "prefix": prefix, "delimiter": delimiter, "encoding-type": "url"}
            return self._send("GET", "", _present({**query, name: value}))

        document = self._first_page(ask("start-after", marker)) if self._lists_v2 else None
        if document is None:
            yield from super()._pages(prefix, marker, delimiter)
            return
        while True:
            token = protocol.field(document, "NextContinuationToken")
            # The store prepares the next page while this one is parsed and used.
            following = ask("continuation-token", token) if token else None
            try:
                page = self._parse(document, prefix)
                yield page
                if not page.truncated:
                    return
                if following is None:
                    marker = self._next_marker(page, prefix, marker)
                    following = ask("start-after", marker)
                document = following.finish().document
            finally:
                if following:
                    following.close()

    def _first_page(self, exchange: _Exchange) -> bytes | None:
        """Return the first page of a version 2 listing, or None if the store has only version 1."""
        try:
            document = exchange.finish().document
            if b"<KeyCount>" in document or b"<NextContinuationToken>" in document:
                return document
        except RefusedError as error:
            if type(error) is not RefusedError or exchange.status not in (400, 405, 501):
                raise
        self._lists_v2 = False
        return None

    def _parse(self, document: bytes, prefix: str) -> Page:
        try:
            return protocol.parse_page(document, prefix)
        except ValueError:
            if b"<ListBucketResult" in document[:200]:
                raise TransientError(f"{self.root}{prefix}: the listing arrived damaged.") from None
            raise self._not_a_store() from None

    def _send(
        self,
        method: str,
        key: str,
        query: Mapping[str, str] = _NONE,
        data: Data = b"",
        payload: str = EMPTY,
        metadata: Mapping[str, str] = _NONE,
        extra: str = "",
        copy: Sequence[tuple[str, str]] = (),
    ) -> _Exchange:
        route = self._route
        if method not in ("GET", "HEAD") and self._access.keys == NO_KEYS:  # the bucket may be a stranger's
            raise self._needs_keys(f"Without them, {self.root}{key} cannot be written.")
        try:
            path, encoded = route.base + encode_path(key), encode_query(query) if query else ""
            connection = route.connections.take()
        except (OSError, UnicodeError) as error:
            raise self._network_error(key, error) from error
        if method in ("PUT", "POST"):
            extra += f"Content-Length: {len(data)}\r\n"
        signed = route.signer.headers(method, path, encoded, payload, metadata, self.now(), copy)
        head = (
            f"{method} {route.origin}{path}{'?' if encoded else ''}{encoded} HTTP/1.1\r\n"
            f"{signed}{extra}{route.ending}"
        )
        exchange = _Exchange(self, route, connection, method, key or query.get("prefix", ""))
        try:
            connection.send(head.encode(), data)
        except ConnectionError:
            pass  # a store that refuses an upload may hang up first, and its answer says why
        except OSError as error:
            raise exchange.failure(error) from error
        return exchange

    def _refusal(
        self, route: _Route, key: str, status: int, headers: Mapping[str, str], document: bytes
    ) -> StorageError:
        region = headers.get("x-amz-bucket-region") or protocol.field(document, "Region")
        if (
            status in (301, 307, 400)
            and _is_region(region)
            and route.access.in_region(region) != route.access
        ):
            self._route = _Route(route.access.in_region(region), self._bucket, self._timeout)
            return TransientError(f"{self.root} is in the region {region}.")
        code, message = protocol.field(document, "Code"), protocol.field(document, "Message")
        if status == 403 and code in ("", "AccessDenied") and self._access.keys == NO_KEYS:
            return self._needs_keys(f"{self.root}{key} is not public at {route.access.endpoint}.")
        if status == 200:  # the store failed after it had begun to answer, so the code says little
            status = 404 if code == "NoSuchUpload" else 500
        return self._answer_error(key, status, code, message, headers)

    def _needs_keys(self, reason: str) -> NoKeysError:
        return NoKeysError(f"{no_keys_message(self.root.partition(':')[0])} {reason}")


class _Route:
    """How requests for one bucket are addressed, signed and carried."""

    def __init__(self, access: Access, bucket: str, timeout: float) -> None:
        label = f"{bucket}." if access.is_virtual(bucket) else ""
        authority = label + access.authority
        # A wildcard certificate covers one label. A name with dots goes only in the Host header.
        host = access.host if access.secure and "." in bucket else label + access.host
        proxy = proxy_for(access.secure, host, access.port)
        try:
            tls = tls_context(access.ca_file, access.ca_pem) if access.secure else None
        except OSError as error:
            raise UsageError(
                f"{access.ca_file or 'JOBKIT_CA_CERTIFICATES'} is not a PEM certificate. "
                "Give a file that begins with -----BEGIN CERTIFICATE-----."
            ) from error
        self.access = access
        self.base = "/" if label else f"/{bucket}/"
        self.origin = f"http://{authority}" if proxy and not tls else ""
        self.ending = f"User-Agent: jobkit/{__version__}\r\n{proxy.header if proxy and not tls else ''}\r\n"
        self.signer = Signer(access.keys, access.region, authority)
        self.connections = Connections(host, access.port, tls, proxy, timeout)


class _Exchange(RemoteBody):
    """A request that has been sent, and then its answer."""

    status = 0
    document = b""

    def __init__(
        self, store: DirectStore, route: _Route, connection: Connection, method: str, key: str
    ) -> None:
        self._store, self._route, self._method, self._key = store, route, method, key
        self._connection = connection
        self._open = True

    def begin(self) -> _Exchange:
        """Wait for the headers, and raise unless they bring success."""
        try:
            self.status, self.headers = self._connection.read_head(self._method)
            self._store._reached = True
            if self.status < 300:
                return self
            document = self._connection.read_all()
        except OSError as error:
            raise self.failure(error) from error
        self.close()
        raise self._store._refusal(self._route, self._key, self.status, self.headers, document)

    def finish(self, timeout: float | None = None) -> _Exchange:
        """Read an answer that is not an object's content, and raise unless it tells of success."""
        try:
            if timeout:
                self._route.connections.set_timeout(self._connection, timeout)
            self.begin()
            self.document = self._connection.read_all()
        except OSError as error:
            raise self.failure(error) from error
        finally:
            if timeout and self._open:
                self._connection.reusable = False
            self.close()
        if protocol.is_error(self.document):
            raise self._store._refusal(self._route, self._key, self.status, self.headers, self.document)
        return self

    def read(self, limit: int) -> Data:
        try:
            return self._connection.read(limit)
        except OSError as error:
            raise self.failure(error) from error

    def read_into(self, buffer: memoryview) -> int:
        try:
            return self._connection.read_into(buffer)
        except OSError as error:
            raise self.failure(error) from error

    def close(self) -> None:
        if self._open:
            self._open = False
            self._route.connections.give_back(self._connection)

    def failure(self, error: OSError) -> StorageError:
        self._connection.reusable = False
        self.close()
        self._route.connections.drop_idle()  # whatever broke this one has probably broken them
        return self._store._network_error(self._key, error)


def _present(query: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in query.items() if value}

"""One bucket as the transfers use it: a driver, the retry loop, and streams that survive a cut."""

from __future__ import annotations

import io
import os
import threading
import time
import zlib
from typing import Any, Callable, Iterator, TypeVar

from jobkit.errors import ChangedError, CorruptError, StorageError
from jobkit.storage import drivers
from jobkit.storage.faults import KeysError, RefusedError, SignatureError, TransientError, changed
from jobkit.storage.keys import NO_KEYS
from jobkit.storage.pool import check_cancelled
from jobkit.storage.relay import Relay, RelayedBody
from jobkit.storage.settings import StorageSettings
from jobkit.storage.store import Body, Head, ObjectInfo, Store
from jobkit.units import format_duration

T = TypeVar("T")

_FIRST_DELAY = 0.02
_LONGEST_DELAY = 4.0
_NOTICE_AFTER = 3.0
_READS_OF_DAMAGED_DATA = 3
_READS_OF_A_MOVING_OBJECT = 5


class Bucket:
    """Calls a driver, and handles faults by waiting, reloading the keys or switching to the next driver."""

    def __init__(
        self,
        settings: StorageSettings,
        scheme: str,
        name: str,
        patience: float,
        on_notice: Callable[[str], None] | None = None,
        relay: Relay | None = None,
    ) -> None:
        self.relay = relay
        self._settings, self._scheme, self._name = settings, scheme, name
        self._patience = patience
        self._on_notice = on_notice
        self._last_notice = float("-inf")
        self._lock = threading.Lock()
        self._timeout = min(30.0, max(2.0, patience / 3))
        self._driver, *self._fallbacks = drivers.candidates(settings, scheme)
        self._access = None if scheme == "file" else drivers.access_for(self._driver, settings, scheme)
        if self._access and self._access.keys == NO_KEYS:  # the drivers differ only in how they sign
            self._driver, self._fallbacks = "direct", []
        self.store = drivers.open_store(self._driver, self._access, scheme, name, self._timeout)

    def call(self, operation: Callable[[Store], T], *, any_version: bool = False) -> T:
        """Run `operation` until it succeeds, is refused, or has failed for longer than our patience.

        Damaged data is read again a few times. With `any_version`, so is an object that was replaced
        meanwhile.
        """
        started = time.monotonic()
        failures = bad_reads = 0
        most_reads = _READS_OF_A_MOVING_OBJECT if any_version else _READS_OF_DAMAGED_DATA
        while True:
            store = self.store
            try:
                return operation(store)
            except TransientError as error:
                failures += 1
                self._pause(error, failures, time.monotonic() - started)
            except (CorruptError, ChangedError) as error:
                bad_reads += 1  # damage on the way does not repeat; damage in the store does
                if bad_reads == most_reads or (isinstance(error, ChangedError) and not any_version):
                    raise
            except RefusedError as error:
                if not self._reopen(store, error):
                    raise

    def head(self, key: str) -> Head | None:
        """Describe an object, or return None if it is missing."""
        return self.call(lambda store: store.head(key))

    def list(self, prefix: str, start_after: str = "") -> Iterator[ObjectInfo]:
        """Yield the objects under `prefix`. After a fault, the listing goes on from the last key that it gave."""

        def begin(store: Store) -> tuple[ObjectInfo | None, Iterator[ObjectInfo]]:
            rest = store.list(prefix, start_after)
            return next(rest, None), rest

        while True:
            info, rest = self.call(begin)
            if info is None:
                return
            yield info
            try:
                for info in rest:
                    yield info
                return
            except (TransientError, RefusedError):
                start_after = info.key

    def _pause(self, error: TransientError, failures: int, waited: float) -> None:
        if waited >= self._patience:
            raise StorageError(f"{error} jobkit gave up after {format_duration(waited)}.") from error
        if self._on_notice and waited > _NOTICE_AFTER and time.monotonic() - self._last_notice > 30:
            self._last_notice = time.monotonic()
            self._on_notice(
                f"{error} jobkit tries again for up to {format_duration(self._patience - waited)}."
            )
        jitter = 0.5 + os.urandom(1)[0] / 510
        delay = min(_FIRST_DELAY * 2 ** min(failures - 1, 10), _LONGEST_DELAY) * jitter
        wake = time.monotonic() + min(delay, self._patience - waited)
        while time.monotonic() < wake:
            time.sleep(min(0.1, delay))
            check_cancelled()

    def _reopen(self, refused: Store, error: RefusedError) -> bool:
        """Switch to newer keys or the next driver, if there are any. Say whether to try again."""
        with self._lock:
            if self.store is not refused:
                return True
            if self._access is None:
                return False
            driver, access = self._driver, self._access
            if isinstance(error, KeysError) or access.keys.session_token:
                access = self._settings.locate(self._scheme)
            if access == self._access:
                if not (isinstance(error, SignatureError) and self._fallbacks):
                    return False
                driver = self._fallbacks.pop(0)
                if not drivers.is_installed(driver):
                    return False
            self.store = drivers.open_store(driver, access, self._scheme, self._name, self._timeout)
            self._driver, self._access = driver, access
            return True


def get_pinned(store: Store, key: str, start: int, length: int | None, version: str | None) -> Body:
    """Start reading exactly this version. Not every store honours If-Match, so the answer is checked too."""
    body = store.get(key, start, length, version)
    if version and body.version != version:
        body.close()
        raise changed(store.root + key)
    return body


class ObjectReader(io.RawIOBase):
    """A stream over one version of an object, which carries on where a cut connection left off.

    An object that is read in order from its first byte to its last is checked against jobkit's digest.
    """

    def __init__(
        self, bucket: Bucket, key: str, version: str | None = None, start: int = 0, length: int | None = None
    ) -> None:
        self._body: Body | None = None
        self._bucket, self._key, self._version = bucket, key, version
        self._position = start
        self._stop = None if length is None else start + length
        self._checked = self._crc = 0
        first = bucket.call(self._connect)
        self.size, self.digest, self._version = first.size, first.digest, first.version
        self._end = self.size if self._stop is None else min(self._stop, self.size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._position, self.size)[whence]
        if target < 0:
            raise OSError("negative seek position")
        if target != self._position:
            self._disconnect()
            self._position = target
        return target

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._end - self._position)]
        if not view:
            return 0
        check_cancelled()
        count = self._bucket.call(lambda store: self._read(store, view))
        if self.digest and self._checked == self._position and self._end == self.size:
            self._checked += count
            self._crc = zlib.crc32(view[:count], self._crc)
            if self._checked == self.size and self._crc != self.digest.crc32:
                raise damaged(self._bucket.store.root + self._key)
        self._position += count
        return count

    def fill(self, buffer: memoryview) -> int:
        """Read until `buffer` is full or the range ends."""
        filled = 0
        while filled < len(buffer) and self._position < self._end:
            filled += self.readinto(buffer[filled:])
        return filled

    def readall(self) -> bytes:
        buffer = bytearray(max(0, self._end - self._position))
        self.fill(memoryview(buffer))
        return bytes(buffer)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self, store: Store) -> Body:
        length = None if self._stop is None else self._stop - self._position
        relay = self._bucket.relay
        if relay and self._version:
            self._body = RelayedBody(relay, store.root + self._key, self._version, self._position, length)
        else:
            self._body = get_pinned(store, self._key, self._position, length, self._version)
        return self._body

    def _read(self, store: Store, view: memoryview) -> int:
        if self._body:
            try:
                return self._receive(store, self._body, view)
            except TransientError:
                pass  # it may only have idled too long, and bytes have moved: reconnect at once
        return self._receive(store, self._connect(store), view)

    def _receive(self, store: Store, body: Body, view: memoryview) -> int:
        try:
            count = body.read_into(view)
            if not count:
                raise TransientError(f"{store.root}{self._key}: the connection closed early.")
            return count
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        body, self._body = self._body, None
        if body:
            body.close()


def damaged(url: str) -> CorruptError:
    """Make the error for an object that does not match its checksum."""
    return CorruptError(f"{url} is damaged: its content does not match its checksum. Upload it again.")

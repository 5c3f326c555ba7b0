"""Sorting what goes wrong into what is worth another try and what is not."""

from __future__ import annotations

import contextlib
import errno
from typing import Iterator

from jobkit.errors import ChangedError, NotFoundError, StorageError, UsageError


class TransientError(StorageError):
    """Throttling, a server fault, a reset or a stall."""


class RefusedError(StorageError):
    """The store understood the request and said no."""


class DeniedError(RefusedError):
    """The keys are right, but may not do this."""


class NoKeysError(UsageError, DeniedError):
    """There are no keys, and this cannot be done without."""


class KeysError(RefusedError):
    """The keys are wrong or have expired: newer ones may help."""


class SignatureError(RefusedError):
    """The endpoint does not take this kind of signature: another driver may help."""


_TRANSIENT_CODES = {
    "InternalError",
    "SlowDown",
    "RequestTimeout",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeTooSkewed",  # the request was held up on its way, or signed before the clock was corrected
}
_DAMAGED_CODES = {"BadDigest", "XAmzContentSHA256Mismatch"}
_KEY_CODES = {
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_SIGNATURE_CODES = {"UnsupportedAuthorizationType", "AuthorizationHeaderMalformed", "UnsupportedSignature"}
_SIGNATURE_WORDS = (
    "authorization type",
    "authorization mechanism",
    "authorization header",
    "signature version",
)
_HINTS = {
    "AccessDenied": "Check that these keys may use this bucket.",
    "NoSuchBucket": "Check the bucket's name, the endpoint and the region, or create the bucket.",
    "PermanentRedirect": "The bucket is at another endpoint: check the endpoint and the region.",
    "VirtualHostDomainRequired": "Set JOBKIT_STORAGE_ADDRESSING=virtual, and name the endpoint by its host.",
}


def http_error(url: str, status: int, code: str, message: str) -> StorageError:
    """Make the error that a store's answer stands for."""
    answer = f"{url}: the store answered {status} {code}".rstrip() + (f" ({message})." if message else ".")
    if status == 404 and code != "NoSuchBucket":
        return NotFoundError(f"{url} does not exist." if code in ("", "NoSuchKey") else answer)
    if status in (412, 416):
        return changed(url)
    if code in _TRANSIENT_CODES | _DAMAGED_CODES or status in (408, 429):
        return TransientError(answer)
    if status >= 500 and status not in (501, 507):
        return TransientError(answer)
    if code in _KEY_CODES:
        return KeysError(f"{answer} Check the keys, and renew them if they are temporary.")
    if code in _SIGNATURE_CODES or any(words in message.lower() for words in _SIGNATURE_WORDS):
        return SignatureError(f"{answer} Check the region, or try another JOBKIT_STORAGE_DRIVER.")
    kind = DeniedError if status == 403 and code in ("", "AccessDenied") else RefusedError
    return kind(f"{answer} {_HINTS.get(code, '') if code else _hint_without_reason(status)}".rstrip())


def _hint_without_reason(status: int) -> str:
    """An answer to HEAD has no body, and a gateway's may have none that can be read."""
    if status in (401, 403):
        return (
            "It gave no reason. Check that the keys are right and current, that they may use this bucket, "
            "and that the endpoint and the region are the bucket's. `jobkit login` changes them."
        )
    return "It gave no reason. Check the endpoint and the region, and any proxy on the way."


def changed(url: str) -> ChangedError:
    """Make the error for an object or file that changed during its copy."""
    return ChangedError(f"{url} changed while it was being copied. Try again once it is no longer written.")


def disk_error(action: str, path: str, error: OSError) -> StorageError:
    """Make the error for a failed step on a local file, with advice if the disk is full."""
    message = f"Cannot {action} {path}: {error.strerror or error}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageError(f"{message} Free some space or inodes there, or choose another disk.")
    if error.errno == errno.ESTALE:  # another machine replaced the file on a shared mount
        return TransientError(message)
    return StorageError(message)


@contextlib.contextmanager
def disk_errors(action: str, path: str) -> Iterator[None]:
    """Raise any OSError of the block as a `disk_error`."""
    try:
        yield
    except OSError as error:
        raise disk_error(action, path, error) from error


def parse_http_date(text: str) -> float:
    """Read "Fri, 25 Dec 2026 10:07:40 GMT" without the email package, which is slow to import."""
    from datetime import datetime, timezone

    _, day, month, year, clock = text.split()[:5]
    hour, minute, second = map(int, clock.split(":"))
    number = "JanFebMarAprMayJunJulAugSepOctNovDec".index(month) // 3 + 1
    return datetime(int(year), number, int(day), hour, minute, second, tzinfo=timezone.utc).timestamp()

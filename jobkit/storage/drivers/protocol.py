"""The S3 protocol as the direct driver speaks it: Signature Version 4, and the XML of requests and answers."""

from __future__ import annotations

import functools
import hashlib
import re
import time
from datetime import datetime, timezone
from typing import Any, Callable, Mapping, Sequence
from urllib.parse import quote, unquote_plus

from jobkit.storage.drivers.remote import Page
from jobkit.storage.keys import Keys
from jobkit.storage.store import ObjectInfo

UNSIGNED = "UNSIGNED-PAYLOAD"
EMPTY = hashlib.sha256().hexdigest()

_is_plain = re.compile("[A-Za-z0-9/._~-]*").fullmatch
is_error = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<Error[\s>]").match

_NAMESPACE = re.compile(rb' xmlns="[^"]*"')
# The order of fields that S3, OBS and MinIO use. Anything else goes through the XML parser.
_USUAL_OBJECT = re.compile(
    r"<Contents><Key>([^<&]*)</Key><LastModified>([^<]{16}):([0-9.]+)Z</LastModified>"
    r'<ETag>(?:&#34;|&quot;|")([^<&"]*)(?:&#34;|&quot;|")</ETag>(?:<Checksum\w+>\w+</Checksum\w+>)*<Size>(\d+)<'
)


def encode_path(key: str) -> str:
    """Percent-encode a key as the signature requires."""
    return key if _is_plain(key) else quote(key, "/~")


def encode_query(query: Mapping[str, str]) -> str:
    """Sort and percent-encode a query as the signature requires."""
    return "&".join(f"{name}={quote(value, '~')}" for name, value in sorted(query.items()))


class Signer:
    """Signs the requests to one host with Signature Version 4. Without keys, it signs nothing."""

    def __init__(self, keys: Keys, region: str, host: str) -> None:
        self._keys, self._region, self._host = keys, region, host
        self._token = [("x-amz-security-token", keys.session_token)] if keys.session_token else []
        self._moment: tuple[int, str, str, Any] = (-1, "", "", None)

    def headers(
        self,
        method: str,
        path: str,
        query: str,
        payload: str,
        metadata: Mapping[str, str],
        when: float,
        copy: Sequence[tuple[str, str]] = (),
    ) -> str:
        """Return the signed header lines of a request that is sent at `when`. `path` and `query` come encoded."""
        if not self._keys.access_key:
            return f"host: {self._host}\r\n"
        now = int(when)
        if self._moment[0] != now:
            self._moment = self._prepare(now)
        _, stamp, scope, hmac = self._moment
        fields = [("host", self._host), ("x-amz-content-sha256", payload), *copy, ("x-amz-date", stamp)]
        if metadata:
            fields += sorted((f"x-amz-meta-{name}", value) for name, value in metadata.items())
        fields += self._token
        names, lines, sent = _spell_out(*fields)
        request = hashlib.sha256(f"{method}\n{path}\n{query}\n{lines}\n{names}\n{payload}".encode())
        signature = hmac(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{request.hexdigest()}").hex()
        return (
            f"{sent}Authorization: AWS4-HMAC-SHA256 Credential={self._keys.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature}\r\n"
        )

    def _prepare(self, now: int) -> tuple[int, str, str, Any]:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        steps = (stamp[:8], self._region, "s3", "aws4_request")
        hmac = _Hmac(("AWS4" + self._keys.secret_key).encode())
        for step in steps:
            hmac = _Hmac(hmac(step))
        return now, stamp, "/".join(steps), hmac


@functools.lru_cache(maxsize=8)  # all reads of one second have the same fields
def _spell_out(*fields: tuple[str, str]) -> tuple[str, str, str]:
    """Return the names of header fields, their lines as they are signed, and their lines as they are sent."""
    return (
        ";".join([name for name, _ in fields]),
        "".join([f"{name}:{value}\n" for name, value in fields]),
        "".join([f"{name}: {value}\r\n" for name, value in fields]),
    )


class _Hmac:
    """HMAC-SHA256 with the key hashed once. hmac.digest gives up the GIL on every call, which costs more."""

    def __init__(self, key: bytes) -> None:
        block = (hashlib.sha256(key).digest() if len(key) > 64 else key).ljust(64, b"\0")
        self._inner = hashlib.sha256(bytes(byte ^ 0x36 for byte in block))
        self._outer = hashlib.sha256(bytes(byte ^ 0x5C for byte in block))

    def __call__(self, text: str) -> bytes:
        inner, outer = self._inner.copy(), self._outer.copy()
        inner.update(text.encode())
        outer.update(inner.digest())
        return outer.digest()


def parse(document: bytes, expected: str) -> Any:
    """Return the root element of a document. Raise ValueError unless its tag is the expected one."""
    from xml.etree import ElementTree

    try:
        root = ElementTree.fromstring(_NAMESPACE.sub(b"", document.lstrip(), count=1))
    except ElementTree.ParseError as error:
        raise ValueError(error) from error
    if root.tag != expected:
        raise ValueError(root.tag)
    return root


def field(document: bytes, name: str) -> str:
    """Return the text of the first element of this name, without parsing the rest."""
    start = document.find(b"<%s>" % name.encode())
    if start < 0:
        return ""
    start += len(name) + 2
    text = document[start : document.find(b"<", start)].decode("utf-8", "replace")
    if "&" not in text:
        return text
    import html

    return html.unescape(text)


def parse_page(document: bytes, prefix: str) -> Page:
    """Read one page of a listing. Raise ValueError if the document is not one."""
    # A store may ignore our request to percent-encode keys, and says so when it has obeyed.
    decode: Callable[[str], str] = unquote_plus if field(document, "EncodingType") == "url" else str
    skip = len(prefix)
    truncated, marker = field(document, "IsTruncated") == "true", decode(field(document, "NextMarker"))
    rows = _USUAL_OBJECT.findall(document.decode())
    folders = []
    usual = len(rows) == document.count(b"<Contents") and b"<CommonPrefixes" not in document
    if not (usual and document.rstrip().endswith(b"</ListBucketResult>")):
        root = parse(document, "ListBucketResult")
        rows = [_row(item) for item in root.findall("Contents")]
        folders = [decode(item.text)[skip:] for item in root.findall("CommonPrefixes/Prefix")]
    objects = [
        ObjectInfo(
            (decode(key) if "%" in key or "+" in key else key)[skip:],
            int(size),
            etag,
            _epoch(minute) + float(seconds),
        )
        for key, minute, seconds, etag, size in rows
    ]
    return Page(objects, folders, truncated, marker)


def completion(tags: tuple[str, ...]) -> bytes:
    """Write the request that joins the parts of a multipart upload."""
    parts = (
        f'<Part><PartNumber>{n}</PartNumber><ETag>"{tag}"</ETag></Part>' for n, tag in enumerate(tags, 1)
    )
    return f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>".encode()


def _row(item: Any) -> tuple[str, ...]:
    key, modified, etag, size = (item.findtext(name, "") for name in ("Key", "LastModified", "ETag", "Size"))
    return key, modified[:16], re.split("[Z+]", modified[17:])[0], etag.strip('"'), size


@functools.lru_cache(maxsize=4096)
def _epoch(minute: str) -> float:
    return datetime.fromisoformat(minute).replace(tzinfo=timezone.utc).timestamp()

"""Addresses of objects and folders. Keys are taken literally: nothing is decoded or split at ? or #."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from jobkit import system
from jobkit.errors import UsageError, did_you_mean

SCHEMES = ("obs", "s3", "file")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)  # one letter is a drive
_MANGLED_URL = re.compile(r"\s*(obs|s3)[:\uff1a][/\\]+(.*)", re.DOTALL | re.IGNORECASE)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


@dataclass(frozen=True)
class Location:
    """A parsed URL. A local location has no bucket, and its key is the absolute path, spelled with "/"."""

    scheme: str
    bucket: str
    key: str

    @property
    def url(self) -> str:
        if self.is_local:
            return f"file://{self.key}" if self.key.startswith("/") else f"file:///{self.key}"
        return f"{self.scheme}://{self.bucket}/{self.key}"

    @property
    def address(self) -> str:
        """The URL as people write it: a local location is its plain path."""
        return self.key if self.is_local else self.url

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def path(self) -> Path:
        """The local path. Asking a location in a bucket for it is a UsageError."""
        if not self.is_local:
            raise UsageError(f"{self.url} is in a bucket, and a local path is needed here.")
        return Path(self.key)

    @property
    def prefix(self) -> str:
        """What the keys in this folder start with."""
        return self.key + "/" if self.key and not self.key.endswith("/") else self.key


def parse(url: str) -> Location:
    """Read an obs://, s3:// or file:// URL, or a path. Anything else is a UsageError."""
    match = _URL.fullmatch(url)
    if not match:
        mangled = _MANGLED_URL.fullmatch(url)  # pathlib and normpath turn "obs://" into "obs:/"
        if mangled:
            meant = "://".join(mangled.groups()).replace("\\", "/")
            raise UsageError(f"{url!r} is not an address. Did you mean '{meant}'?")
        return _local(url)
    scheme, rest = match.group(1).lower(), match.group(2)
    if scheme not in SCHEMES:
        raise UsageError(
            f"{url}: jobkit cannot read '{scheme}://'.{did_you_mean(scheme, SCHEMES)} "
            "Use obs://, s3://, file:// or a path."
        )
    if scheme == "file":
        return _local(_path_of(rest[len("localhost") :] if rest.startswith("localhost/") else rest))
    bucket, _, key = rest.partition("/")
    if not _BUCKET.fullmatch(bucket):
        raise UsageError(f"{url}: '{bucket}' is not a bucket name. Write {scheme}://BUCKET/KEY.")
    return Location(scheme, bucket, key)


def join(url: str, *parts: str) -> str:
    """Append names to a URL, with one slash between them."""
    for part in filter(None, parts):
        url += ("" if url.endswith("/") else "/") + part.lstrip("/")
    return url


def _path_of(address: str) -> str:
    """Read what follows file://, which on Windows may be /C:/folder or server/share/folder."""
    if not system.WINDOWS or re.match(r"[A-Za-z]:|[.~]|$", address):
        return address
    if re.match("/[A-Za-z]:", address):
        return address[1:]
    return address if address.startswith(("/", "\\")) else f"//{address}"


def _local(path: str) -> Location:
    if not path or "\0" in path:
        raise UsageError(f"{path!r} is not a path. Use obs://, s3://, file:// or a path.")
    absolute = system.slashed(os.path.abspath(os.path.expanduser(path)))
    keeps_slash = path.endswith(("/", os.sep)) and not absolute.endswith("/")
    return Location("file", "", absolute + "/" if keeps_slash else absolute)

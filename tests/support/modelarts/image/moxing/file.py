"""The documented calls of mox.file that work on OBS, with their documented oddities. Python 3.7."""

import http.client
import json
import os
import shutil
from collections import namedtuple
from urllib.parse import urlencode, urlsplit

Response = namedtuple("Response", "status errorCode")
Stat = namedtuple("Stat", "length mtime_nsec is_directory")


class MoxFileNotExistsException(Exception):
    pass


class _MoxFileBaseRespException(Exception):
    def __init__(self, resp):
        super().__init__(f"OBS answered {resp}")
        self.resp = resp


class MoxFileRespException(_MoxFileBaseRespException):
    pass


class MoxFileReadException(_MoxFileBaseRespException):
    """The stream broke after the answer had begun, so the status is one of success."""


class File:
    def __init__(self, name, mode):
        assert mode == "rb"
        self._name, self._position, self._size = name, 0, stat(name).length

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def seek(self, offset):
        self._position = offset

    def read(self, n=-1):
        end = self._size if n < 0 else min(self._size, self._position + n)
        data = (
            _ask("get", self._name, range=f"bytes={self._position}-{end - 1}")
            if end > self._position
            else b""
        )
        self._position += len(data)
        return data


def stat(url):
    try:
        if not url.endswith("/"):
            return Stat(*json.loads(_ask("head", url)), False)
    except MoxFileRespException as error:
        if error.resp.status != 404:
            raise
    if _under(url):
        return Stat(0, 0, True)
    raise MoxFileNotExistsException(url)


def list_directory(url, recursive=False):
    """Folders are listed too, with no slash to tell them by, and in no particular order."""
    keys = _under(url)
    if not keys:
        raise OSError(f"No such directory: {url}")
    paths = [key.rstrip("/").split("/") for key in keys if key]
    return list(
        {"/".join(path[: depth + 1]) for path in paths for depth in range(len(path) if recursive else 1)}
    )


def read(url, binary=False):
    data = _ask("get", url)
    return data if binary else data.decode()


def write(url, data, binary=False):
    _ask("put", url, body=data if binary else data.encode())


def copy(src_url, dst_url):
    if "://" not in dst_url:
        with open(dst_url, "wb") as file:
            shutil.copyfileobj(File(src_url, "rb"), file)
        return
    with open(src_url, "rb") as file:
        write(dst_url, file.read(), binary=True)


def copy_parallel(src_url, dst_url):
    if "://" in src_url:
        names = [key for key in _under(src_url) if key and not key.endswith("/")]
    else:
        names = [
            os.path.relpath(f"{at}/{name}", src_url) for at, _, names in os.walk(src_url) for name in names
        ]
    for name in names:
        if "://" not in dst_url:
            os.makedirs(os.path.dirname(f"{dst_url}/{name}"), exist_ok=True)
        copy(f"{src_url.rstrip('/')}/{name}", f"{dst_url.rstrip('/')}/{name}")


def shift(src, dst):
    """Only `os.path.exists`, of all that the real one replaces."""
    exists = os.path.exists
    os.path.exists = lambda path: bool(_under(path)) if "://" in str(path) else exists(path)


def remove(url, recursive=False):
    if not stat(url).is_directory:
        _ask("delete", url)
    elif recursive:
        for key in _under(url):
            _ask("delete", f"{url.rstrip('/')}/{key}")


def _under(url):
    folder = url.rstrip("/") + "/"
    return [key[len(folder.split("/", 3)[3]) :] for key in json.loads(_ask("list", folder))]


def _ask(operation, url, body=b"", **fields):
    scheme, _, bucket, key = url.split("/", 3)
    assert scheme in ("obs:", "s3:"), url
    service = urlsplit(os.environ["MOXING_SERVICE"])
    connection = http.client.HTTPConnection(service.netloc, timeout=120)
    try:
        connection.request(
            "POST", f"{service.path}/{operation}?{urlencode(dict(fields, bucket=bucket, key=key))}", body
        )
        reply = connection.getresponse()
        try:
            content = reply.read()
        except (http.client.IncompleteRead, ConnectionError):
            raise MoxFileReadException(Response(reply.status, None)) from None
    finally:
        connection.close()
    if reply.status >= 300:
        raise MoxFileRespException(Response(reply.status, content.decode()))
    return content

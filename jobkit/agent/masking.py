"""Knows a job's secrets, and keeps them out of logs and messages, even one that is printed in two writes."""

from __future__ import annotations

import json
import os
import re
from typing import Iterable, Mapping, Sequence
from urllib.parse import quote

from jobkit.storage.settings import KEY_VARIABLES, SECRET_VARIABLES, StorageSettings

MASK = b"***"
WIDE_FORM = " as "  # between a form's name and its encoding
SHORTEST_SECRET = 6  # masking "1" or "true" would wreck the log and protect nothing

# A local or Slurm job inherits the user's shell, with tokens that the job does not name.
_TOKEN_NAME = re.compile(r"(^|_)(TOKEN|SECRET|(API|ACCESS|SECRET)_?KEY|PASSWORD|SK)$")
_TOKEN_SHAPE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+][\w+/=.-]{15,}")
_SHORTEST_KEY_ID = 16  # a private store's may be a user's name or a common word


def secret_values(names: Iterable[str]) -> list[bytes]:
    """The values to keep out of logs, longest first: the named variables, storage keys and evident tokens."""
    values = _forms([*names, *SECRET_VARIABLES, *_evident_tokens()]).values()
    return sorted(set(values), key=len, reverse=True)


def secrets_in_files(names: Sequence[str]) -> dict[str, bytes]:
    """The values to keep out of files, each under a name by which a later attempt finds its own value."""
    short_ids = [keys[0] for keys in KEY_VARIABLES.values() if len(os.getenv(keys[0], "")) < _SHORTEST_KEY_ID]
    keys = [name for name in SECRET_VARIABLES if name not in short_ids]
    return {**_forms([*names, *keys, *_evident_tokens()]), **_wide_forms(_forms(_given_to_script(names)))}


def script_has_secrets(names: Sequence[str]) -> bool:
    """Whether the ranks' environment holds any secret."""
    return bool(_forms(_given_to_script(names)))


def _given_to_script(names: Sequence[str]) -> list[str]:
    withheld = withheld_keys(names)
    present = [name for name in SECRET_VARIABLES if _TOKEN_SHAPE.fullmatch(os.getenv(name, ""))]
    return [name for name in (*names, *present, *_evident_tokens()) if name not in withheld]


def withheld_keys(asked_for: Sequence[str]) -> list[str]:
    """The variables of the storage keys that the ranks do not get."""
    if StorageSettings().chosen_driver() == "moxing":  # any keys here are the platform's, for its library
        return []
    return [name for names in KEY_VARIABLES.values() if not set(names) & set(asked_for) for name in names]


def _wide_forms(forms: Mapping[str, bytes]) -> dict[str, bytes]:
    """Each form in UTF-16 and UTF-32. Without the zeros at its ends, ASCII is the same in both byte orders."""
    return {
        f"{label}{WIDE_FORM}{encoding}": value.decode(errors="replace").encode(encoding).strip(b"\0")
        for label, value in forms.items()
        if value not in bytes(range(256))  # or "123456" would be found in every array that counts upwards
        for encoding in ("UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE")
    }


def _evident_tokens() -> list[str]:
    return sorted(
        name
        for name, value in os.environ.items()
        if _TOKEN_NAME.search(name) and _TOKEN_SHAPE.fullmatch(value)
    )


def _forms(names: Iterable[str]) -> dict[str, bytes]:
    """Each variable's value as a script may write it: as it is, in JSON, in a URL, and in quotes."""
    forms = {}
    for name in names:
        # Line by line, since a key of several lines may be printed indented or with other line ends.
        lines = [line.strip() for line in os.fsencode(os.environ.get(name, "")).splitlines()]
        for number, line in enumerate(lines, 1):
            if len(line) >= SHORTEST_SECRET:
                label = f"{name} line {number}" if lines[1:] else name
                forms[label] = line
                forms[f"{label} in JSON"] = json.dumps(os.fsdecode(line))[1:-1].encode()
                forms[f"{label} in a URL"] = quote(line, safe="").encode()
                quoted = {
                    "by export": re.sub(rb'([$`"\\])', rb"\\\1", line),
                    "by a shell": line.replace(b"'", b"'\\''"),
                    "by Python": os.fsencode(repr(os.fsdecode(line))[1:-1]),
                    "in YAML": line.replace(b"'", b"''"),
                }
                forms.update({f"{label} quoted {how}": text for how, text in quoted.items()})
    return forms


class Masker:
    """Replaces secrets in a stream of bytes."""

    def __init__(self, secrets: list[bytes]) -> None:
        self._secrets = secrets
        self._pattern = re.compile(b"|".join(map(re.escape, secrets))) if secrets else None
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Mask more output. An ending that may begin a secret is held back."""
        data = self._held + data
        cut = len(data) - unfinished_secret(data, self._secrets)
        for secret in self._secrets:  # never cut through a whole secret
            start = data.find(secret, max(0, cut - len(secret) + 1))
            cut = start if 0 <= start < cut else cut
        self._held = data[cut:]
        return self.mask(data[:cut])

    def finish(self) -> bytes:
        """Give up what was held back, at the end of the stream."""
        rest, self._held = self._held, b""
        return self.mask(rest)

    def mask(self, data: bytes) -> bytes:
        """Mask a text that is complete."""
        if self._pattern and any(secret in data for secret in self._secrets):
            return self._pattern.sub(MASK, data)
        return data

    def mask_excerpt(self, data: bytes) -> bytes:
        """Mask a text that may begin in the middle of a secret, or shorten one with three dots."""
        pieces = self.mask(data).split(b"...")
        for index, piece in enumerate(pieces[:-1]):
            cut = unfinished_secret(piece, self._secrets)
            pieces[index] = piece[:-cut] + MASK if cut >= SHORTEST_SECRET else piece
        data = b"...".join(pieces)
        cut = max((_overlap(data[: len(secret)][::-1], secret[::-1]) for secret in self._secrets), default=0)
        return MASK + data[cut:] if cut >= SHORTEST_SECRET else data


def unfinished_secret(data: bytes, secrets: Iterable[bytes]) -> int:
    """The length of the longest ending of `data` that further writes could make a secret."""
    return max((_overlap(data, secret) for secret in secrets), default=0)


def _overlap(data: bytes, secret: bytes) -> int:
    """The length of the longest ending of `data` that is a proper beginning of `secret`."""
    start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[:1], start + 1)
    return len(data) - start if start >= 0 else 0

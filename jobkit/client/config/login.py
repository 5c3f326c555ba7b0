"""Saves keys and an account's settings as a profile. Nothing is contacted."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jobkit.backends.base import merge_native, without_blanks
from jobkit.backends.registry import backend_class
from jobkit.client.config.profile_file import check_profile, read_tree, write_profile
from jobkit.client.config.profiles import Profile, profile_path
from jobkit.client.config.yaml_tree import Origin, plain
from jobkit.errors import UsageError
from jobkit.storage.keys import Keys
from jobkit.storage.location import parse


def saved_values(name: str) -> dict[str, Any]:
    """Return the profile as it is written, unchecked, so that logging in again can mend it."""
    path = profile_path(name)
    values: dict[str, Any] = plain(read_tree(path)) if path.exists() else {}
    return values


def save_login(name: str, service: str, keys: Keys | Path | None, given: Mapping[str, str | None]) -> Profile:
    """Change what is given in a profile and keep the rest. A path for `keys` is read at each use.

    Logging in to a service does not send jobs there. Only a "backend" among the given settings does.
    """
    kind = backend_class(service)
    flags = {key: value.strip() for key, value in given.items() if value and value.strip()}
    changes = {
        "backend": flags.get("backend"),
        "bucket": _bucket(flags.get("bucket")),
        "storage": {
            "region": flags.get("region"),
            "endpoint": flags.get("obs_endpoint"),
            "ca_file": _ca_file(flags.get("ca_file")),
        },
    }
    values = kind.apply_login(saved_values(name), flags)
    values = merge_native(values, without_blanks(changes))
    if keys:
        values["storage"] = merge_native(values.get("storage") or {}, _key_settings(keys))
    path = profile_path(name)
    profile = Profile.from_file(check_profile(values, Origin(str(path), path.parent)))
    is_for_jobs = profile.backend in (None, service)  # a cluster's profile may want only the storage keys
    kind.check_login(profile.options.get(service, {}), profile.storage, flags, is_for_jobs)
    write_profile(path, values)
    return profile


def _key_settings(keys: Keys | Path) -> dict[str, str | None]:
    none = dict.fromkeys(["access_key", "secret_key", "session_token", "credentials_file", "aws_profile"])
    if isinstance(keys, Path):
        return {**none, "credentials_file": str(keys)}
    token = keys.session_token or None
    return {**none, "access_key": keys.access_key, "secret_key": keys.secret_key, "session_token": token}


def _bucket(text: str | None) -> str | None:
    """Make a URL of a bucket, which the console shows as a bare name or as /bucket/folder."""
    return text and parse(text if "://" in text else f"obs://{text.lstrip('/')}").url.rstrip("/")


def _ca_file(text: str | None) -> str | None:
    if text and not os.path.isfile(os.path.expanduser(text)):
        raise UsageError(f"The CA file {text} does not exist. Check the path after --ca-file.")
    return text and os.path.abspath(os.path.expanduser(text))

"""Where the API is and which keys open it. Nothing here contacts anything."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from jobkit.backends.modelarts.sdk import sdk
from jobkit.errors import UsageError, did_you_mean
from jobkit.storage.keys import Keys
from jobkit.storage.settings import StorageSettings

_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.ASCII)
_REGION_IN_HOST = re.compile(r"(?:modelarts|obs)\.([a-z]{2}(?:-[a-z]+)+(?:-\d+)?)\.")


@dataclass(frozen=True)
class Connection:
    endpoint: str
    region: str | None
    project_id: str | None  # None: to be looked up
    workspace: str
    ca_file: str | None
    settings: StorageSettings

    def keys(self) -> Keys:
        """Read each time, since a file of temporary keys may have been renewed."""
        return own_keys(self.settings)


def connect(options: Mapping[str, Any], settings: StorageSettings) -> Connection:
    """`options` are those of `options.modelarts`. Whatever is missing is a UsageError."""
    own_keys(settings)
    endpoint, region = _own_endpoint(options), region_of(options, settings)
    project_id = options.get("project_id") or _variable("HUAWEICLOUD_SDK_PROJECT_ID")
    if not (endpoint or region):
        raise UsageError(
            "Which ModelArts? Run `jobkit login`, or set options.modelarts.region (or MODELARTS_ENDPOINT)."
        )
    # A private install's keys must not be shown to the public cloud's IAM.
    if not project_id and not (region and (not endpoint or _variable("HUAWEICLOUD_SDK_IAM_ENDPOINT"))):
        raise UsageError(
            "With its own endpoint, ModelArts needs the project id from the console's My Credentials page. "
            "Run `jobkit login --project-id ID`, or set HUAWEICLOUD_SDK_PROJECT_ID."
        )
    if project_id and not re.fullmatch(r"[A-Za-z0-9_-]+", project_id):
        raise UsageError(
            f"'{project_id}' is not a project id. Copy it from the console's My Credentials page."
        )
    endpoint = checked_endpoint(endpoint) if endpoint else public_endpoint(region or "")
    return Connection(
        endpoint, region, project_id, options.get("workspace") or "0", _ca_file(options, settings), settings
    )


def region_of(options: Mapping[str, Any], settings: StorageSettings) -> str | None:
    return (
        options.get("region")
        or region_in(_own_endpoint(options))
        or settings.region
        or _variable("HUAWEICLOUD_SDK_REGION")
        or region_in(settings.endpoint or _variable("S3_ENDPOINT"))
    )


def own_keys(settings: StorageSettings) -> Keys:
    """Never empty: without keys the SDK would go looking for a metadata service."""
    located = dataclasses.replace(settings, region=settings.region or "any")  # keys need no endpoint
    try:
        return located.access("obs").keys
    except UsageError as error:
        raise UsageError(str(error).replace("for obs://", "for ModelArts")) from None


def expiry(keys: Keys) -> float | None:
    """When temporary keys lapse, where their source says."""
    try:
        moment = datetime.fromisoformat(keys.expires.replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def checked_endpoint(text: str) -> str:
    endpoint = (text if "://" in text else f"https://{text}").rstrip("/").lower()
    if not _ENDPOINT.fullmatch(endpoint):
        shown = re.sub("//.*@", "//", endpoint)
        raise UsageError(
            f"'{shown}' is not an endpoint. Write https://HOST or https://HOST:PORT, with no path after it."
        )
    return endpoint


def public_endpoint(region: str) -> str:
    known = sdk("huaweicloudsdkmodelarts.v1.region.modelarts_region").ModelArtsRegion.static_fields
    if region not in known:
        raise UsageError(
            f"'{region}' is not a public ModelArts region.{did_you_mean(region, known)} "
            "For a private install or a new region, give its endpoint too."
        )
    return str(known[region].endpoints[0])


def region_in(endpoint: str | None) -> str | None:
    match = _REGION_IN_HOST.search(endpoint or "")
    return match[1] if match else None


def _own_endpoint(options: Mapping[str, Any]) -> str | None:
    return options.get("endpoint") or _variable("MODELARTS_ENDPOINT")


def _ca_file(options: Mapping[str, Any], settings: StorageSettings) -> str | None:
    named = [options.get("ca_file"), settings.ca_file, _variable("JOBKIT_CA_FILE")]
    paths = [os.path.abspath(os.path.expanduser(path)) for path in named if path]
    # A run records the path on the submitter's machine, and this may be another.
    found = next(filter(os.path.isfile, paths), None)
    if paths and not found:
        raise UsageError(f"The CA file {paths[0]} does not exist. Check ca_file.")
    return found


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None

"""Where the API is, which keys open it, and what `jobkit login` saves of that. Nothing is contacted."""

from __future__ import annotations

import dataclasses
import importlib
import logging
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from jobkit import __version__
from jobkit.backends.base import merge_native, without_blanks
from jobkit.errors import UsageError, did_you_mean
from jobkit.storage.keys import Keys
from jobkit.storage.settings import StorageSettings, variable

_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.ASCII)
_LOGIN_OPTIONS = ("endpoint", "project_id", "workspace", "pool", "flavor", "image", "engine")
_REGION_IN_HOST = re.compile(r"(?:modelarts|obs)\.([a-z]{2}(?:-[a-z]+)+(?:-\d+)?)\.")
_WHERE_TO_FIND = {
    "flavor": "`jobkit flavors`",
    "engine": "`jobkit engines`",
    "image": "the SWR console",
    **dict.fromkeys(["pool", "workspace", "project_id"], "Huawei's console"),
}

_USER_AGENT = "huaweicloudsdkcore.http.user_agent"


@dataclass(frozen=True)
class Connection:
    """All that is needed to call the API of one account."""

    endpoint: str
    region: str | None
    project_id: str | None  # None: to be looked up
    workspace: str
    ca_file: str | None
    settings: StorageSettings

    def keys(self) -> Keys:
        """Read the keys anew, since a file of temporary keys may have been renewed."""
        return own_keys(self.settings)


def connect(options: Mapping[str, Any], settings: StorageSettings) -> Connection:
    """Work out the connection from `options.modelarts` and the environment, or say what is missing."""
    own_keys(settings)
    endpoint, region = _own_endpoint(options), region_of(options, settings)
    project_id = options.get("project_id") or variable("HUAWEICLOUD_SDK_PROJECT_ID")
    if not (endpoint or region):
        raise UsageError(
            "No region or endpoint of ModelArts is set. "
            "Run `jobkit login`, or set options.modelarts.region (or MODELARTS_ENDPOINT)."
        )
    # A private install's keys must not be shown to the public cloud's IAM.
    if not project_id and not (region and (not endpoint or variable("HUAWEICLOUD_SDK_IAM_ENDPOINT"))):
        raise UsageError(
            "With its own endpoint, ModelArts needs the project id from the console's My Credentials page. "
            "Run `jobkit login --project-id ID`, or set HUAWEICLOUD_SDK_PROJECT_ID."
        )
    if project_id and not re.fullmatch(r"[A-Za-z0-9_-]+", project_id):
        raise UsageError(
            f"'{project_id}' is not a project id. Copy it from the console's My Credentials page."
        )
    endpoint = _checked_endpoint(endpoint) if endpoint else public_endpoint(region or "")
    return Connection(
        endpoint, region, project_id, options.get("workspace") or "0", _ca_file(options, settings), settings
    )


def region_of(options: Mapping[str, Any], settings: StorageSettings) -> str | None:
    """Return the region that the options, the storage settings or the environment name."""
    return (
        options.get("region")
        or region_in(_own_endpoint(options))
        or settings.region
        or variable("HUAWEICLOUD_SDK_REGION")
        or region_in(settings.endpoint or variable("S3_ENDPOINT"))
    )


def own_keys(settings: StorageSettings) -> Keys:
    """Return this machine's keys or raise. Without keys, the SDK would go looking for a metadata service."""
    located = dataclasses.replace(settings, region=settings.region or "any")  # keys need no endpoint
    try:
        return located.access("obs").keys
    except UsageError as error:
        raise UsageError(str(error).replace("for obs://", "for ModelArts")) from None


def _checked_endpoint(text: str) -> str:
    endpoint = (text if "://" in text else f"https://{text}").rstrip("/").lower()
    if not _ENDPOINT.fullmatch(endpoint):
        shown = re.sub("//.*@", "//", endpoint)
        raise UsageError(
            f"'{shown}' is not an endpoint. Write https://HOST or https://HOST:PORT, with no path after it."
        )
    return endpoint


def public_endpoint(region: str) -> str:
    """Return the API's address in a region of the public cloud."""
    known = sdk("huaweicloudsdkmodelarts.v1.region.modelarts_region").ModelArtsRegion.static_fields
    if region not in known:
        raise UsageError(
            f"'{region}' is not a public ModelArts region.{did_you_mean(region, known)} "
            "For a private install or a new region, give its endpoint too."
        )
    return str(known[region].endpoints[0])


def region_in(endpoint: str | None) -> str | None:
    """Return the region that an endpoint's host name holds, if it holds one."""
    match = _REGION_IN_HOST.search(endpoint or "")
    return match[1] if match else None


def apply_login(profile: dict[str, Any], given: Mapping[str, str]) -> dict[str, Any]:
    """Set the given options in a profile's values, and drop the saved ones that would contradict them."""
    options, storage = _section(_section(profile, "options"), "modelarts"), _section(profile, "storage")
    if (given.get("image") or given.get("engine")) and not installs_moxing(options):
        options.pop("engine", None)
        options.pop("engine_version", None)
    old, new = options.get("region") or storage.get("region"), given.get("region")
    if old and new and old != new and not options.get("endpoint"):
        options.pop("region", None)
        options.pop("project_id", None)  # each region has its own
        if region_in(str(storage.get("endpoint"))) == old:
            del storage["endpoint"]
    changes = {"options": {"modelarts": {key: given.get(key) for key in _LOGIN_OPTIONS}}}
    return merge_native(profile, without_blanks(changes))


def check_login(
    options: Mapping[str, Any], settings: StorageSettings, given: Mapping[str, str], is_default: bool
) -> None:
    """Raise UsageError unless the settings locate OBS, and ModelArts too if it is the default backend."""
    for name, source in _WHERE_TO_FIND.items():
        if re.fullmatch(r"(<.*>|\$?[A-Z_]+|ORG/NAME:TAG)", given.get(name, "")):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} {given[name]} is a placeholder. Give a real one, from {source}.")
    for endpoint in filter(None, (options.get("endpoint"), settings.endpoint)):
        _checked_endpoint(endpoint)
    if is_default and not options.get("endpoint"):
        region = options.get("region") or settings.region
        if not region:
            raise UsageError("Give --region, such as cn-north-4, or for a private install --endpoint.")
        public_endpoint(region)
    if not settings.endpoint and (given.get("endpoint") or not settings.region):
        raise UsageError("With --endpoint, give the install's --obs-endpoint too.")


def installs_moxing(options: Mapping[str, Any]) -> bool:
    """Whether unchecked options ask for install_moxing, which uses an image and an engine together."""
    from jobkit.backends.values import TRUE  # brings pydantic, which reading a status does not need

    return str(options.get("install_moxing")).lower() in TRUE


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    section = values.get(key)
    return section if isinstance(section, dict) else {}


def _own_endpoint(options: Mapping[str, Any]) -> str | None:
    return options.get("endpoint") or variable("MODELARTS_ENDPOINT")


def _ca_file(options: Mapping[str, Any], settings: StorageSettings) -> str | None:
    named = [options.get("ca_file"), settings.ca_file, variable("JOBKIT_CA_FILE")]
    paths = [os.path.abspath(os.path.expanduser(path)) for path in named if path]
    # A run records the path on the submitter's machine, and this may be another.
    found = next(filter(os.path.isfile, paths), None)
    if paths and not found:
        raise UsageError(f"The CA file {paths[0]} does not exist. Check ca_file.")
    return found


def sdk(module: str = "huaweicloudsdkmodelarts.v1") -> Any:
    """Import a module of the official SDK, which takes a second or more, without its side effects."""
    if _USER_AGENT not in sys.modules:
        # Importing the real one writes an id into ~/.huaweicloud, to be sent with this machine's details.
        plain = sys.modules[_USER_AGENT] = ModuleType(_USER_AGENT)
        vars(plain)["user_agent_string"] = f"jobkit/{__version__}"
    logger = logging.getLogger("HuaweiCloud-SDK-ModelArtsClient")
    logger.handlers = logger.handlers or [logging.NullHandler()]  # or each fault is printed to stderr
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The ModelArts SDK lacks {error.name}. Run: pip install huaweicloudsdkmodelarts"
        ) from error

"""A profile on disk: read with the care of a job file, and written so that only its owner can read it."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, Field

from jobkit.client.jobfile.document import parse_file
from jobkit.client.jobfile.layers import local_path
from jobkit.client.jobfile.spec import Section
from jobkit.client.jobfile.tree import Place, Tree, locate, plain
from jobkit.client.jobfile.validation import backend_options, require_backend, validate_as
from jobkit.client.profiles import Profile
from jobkit.client.text_files import read_text
from jobkit.errors import NewerFormatError, UsageError, did_you_mean
from jobkit.storage import location
from jobkit.storage.drivers import DRIVERS
from jobkit.storage.settings import StorageSettings

FORMAT = 1


def _key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise ValueError("holds a space or a character that no key has. Paste it again.")
    return text.strip()


def _driver(name: str) -> str:
    choices = ["auto", *DRIVERS]
    if name not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}.{did_you_mean(name, choices)}")
    return name


Key = Annotated[str, AfterValidator(_key)]


class StorageSection(Section):
    driver: Annotated[str, AfterValidator(_driver)] = "auto"
    endpoint: str | None = None
    region: str | None = None
    access_key: Key | None = None
    secret_key: Key | None = None
    session_token: Key | None = None
    credentials_file: str | None = None
    ca_file: str | None = None
    addressing: Literal["auto", "path", "virtual"] = "auto"
    aws_profile: str | None = None
    instance_metadata: bool = False


class ProfileFile(Section):
    format: int = Field(FORMAT, ge=1, le=FORMAT)
    backend: str | None = None
    bucket: str | None = None
    storage: StorageSection = Field(default_factory=StorageSection.model_construct)
    options: dict[str, dict[str, Any]] = {}  # noqa: RUF012


def read_profile(path: Path) -> Profile:
    tree = read_tree(path)
    if not tree:  # as a failed copy leaves it; the defaults would put a cluster's job on this machine
        raise UsageError(
            f"{path}:1: the profile is empty. Run `jobkit login --profile {path.stem}`, "
            "write `backend: local` in it, or delete it."
        )
    return check_profile(tree, Place(str(path), path.parent))


def read_tree(path: Path) -> Tree:
    """The file as written. Only its format is checked."""
    tree = parse_file(read_text(path), Place(str(path), path.parent))
    if not isinstance(tree, dict | None):
        raise UsageError(f"{path}:1: a profile holds `key: value` lines, such as `bucket: obs://lab/jobkit`.")
    written = str((tree or {}).get("format"))
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", written) and float(written) > FORMAT:
        raise NewerFormatError(
            f"{path} has format {written}, and this jobkit reads up to {FORMAT}. Upgrade jobkit to open it."
        )
    return tree or {}


def check_profile(tree: Tree, file: Place) -> Profile:
    _refuse_misplaced(tree, file)
    spec = validate_as(ProfileFile, _without_nulls(plain(tree)), (), tree, file)
    if spec.backend:
        require_backend(spec.backend, locate(tree, ["backend"], file))
    options = backend_options(spec.options, tree, file)
    storage = spec.storage
    if bool(storage.access_key) != bool(storage.secret_key):
        raise locate(tree, ["storage"], file).error(
            "'access_key' and 'secret_key' go together. Run `jobkit login`."
        )
    return Profile(
        spec.backend,
        _bucket(spec.bucket, locate(tree, ["bucket"], file)) if spec.bucket else None,
        StorageSettings(**_with_full_paths(dict(storage), file.folder)),
        {name: _with_full_paths(values, file.folder) for name, values in options.items()},
    )


def write_profile(path: Path, values: dict[str, Any]) -> None:
    """Whole or not at all, and at no moment readable by others. A link to the file stays a link."""
    document = {"format": FORMAT} | {key: value for key, value in values.items() if key != "format"}
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "w", encoding="utf-8", newline="\n") as file:
            yaml.safe_dump(document, file, allow_unicode=True, sort_keys=False, width=1 << 20)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _refuse_misplaced(tree: Tree, file: Place) -> None:
    for key in tree:
        if key in StorageSection.model_fields:
            raise locate(tree, [key], file).error(f"indent '{key}' under 'storage:'.")
    storage = tree.get("storage")
    # A slip such as `secret_key VALUE` makes the value part of a name, which must not be shown.
    for key in [*tree, *(storage if isinstance(storage, dict) else ())]:
        if not re.fullmatch(r"[\w.-]{1,19}", key):
            raise locate(tree, [key] if key in tree else ["storage", key], file).error(
                "this line does not start with a known key. Write `key: value`."
            )


def _bucket(text: str, place: Place) -> str:
    if re.match(r"(obs|s3)[:：]", text) and "://" not in text:
        raise place.error("write the bucket as obs://BUCKET/FOLDER or s3://BUCKET/FOLDER.")
    try:
        return location.parse(text if "://" in text else str(local_path(text, place.folder))).url
    except UsageError as error:
        raise place.error(str(error)) from None


def _with_full_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    files = ("ca_file", "credentials_file", "job_keys_file")
    return {
        key: str(local_path(value, folder)) if value and key in files else value
        for key, value in values.items()
    }


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}

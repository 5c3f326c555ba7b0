"""Reads, checks and writes a profile's file. It is apart from `profiles` because pydantic is slow to import."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, Field, NonNegativeFloat

from jobkit import system
from jobkit.client.config.folders import local_path
from jobkit.client.config.validation import Section, backend_options, require_backend, validate_as
from jobkit.client.config.yaml_reader import read_yaml
from jobkit.client.config.yaml_tree import Origin, Tree, locate, plain, without_nulls
from jobkit.errors import NewerFormatError, UsageError, did_you_mean
from jobkit.storage import location
from jobkit.storage.drivers import DRIVERS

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
    """The keys under `storage:`, which become the storage layer's `StorageSettings`."""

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


class PriceSection(Section):
    """The keys under `price:`, which become the profile's `Price`."""

    card_hour: NonNegativeFloat | None = None
    flavors: dict[str, NonNegativeFloat] = {}  # noqa: RUF012
    currency: str = ""


class ProfileFile(Section):
    """The keys of a profile."""

    format: int = Field(FORMAT, ge=1, le=FORMAT)
    backend: str | None = None
    bucket: str | None = None
    storage: StorageSection = Field(default_factory=StorageSection.model_construct)
    options: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    price: PriceSection = Field(default_factory=PriceSection.model_construct)


def read_profile(path: Path) -> ProfileFile:
    """Read and check the profile at `path`."""
    tree = read_tree(path)
    if not tree:  # as a failed copy leaves it; the defaults would put a cluster's job on this machine
        raise UsageError(
            f"{path}:1: the profile is empty. Run `jobkit login --profile {path.stem}`, "
            "write `backend: local` in it, or delete it."
        )
    return check_profile(tree, Origin(str(path), path.parent))


def read_tree(path: Path) -> Tree:
    """Read the file as it is written, checking only that its format is not too new."""
    tree = read_yaml(Origin(str(path), path.parent))
    if not isinstance(tree, dict | None):
        raise UsageError(f"{path}:1: a profile holds `key: value` lines, such as `bucket: obs://lab/jobkit`.")
    written = str((tree or {}).get("format"))
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", written) and float(written) > FORMAT:
        raise NewerFormatError(
            f"{path} has format {written}, and this jobkit reads up to {FORMAT}. Upgrade jobkit to open it."
        )
    return tree or {}


def check_profile(tree: Tree, file: Origin) -> ProfileFile:
    """Validate a profile's values, and make the paths in them absolute."""
    _refuse_garbled_keys(tree, file)
    spec = validate_as(ProfileFile, without_nulls(plain(tree)), (), tree, file)
    if spec.backend:
        require_backend(spec.backend, locate(tree, ["backend"], file))
    options = backend_options(spec.options, tree, file)
    storage = spec.storage
    if bool(storage.access_key) != bool(storage.secret_key):
        raise locate(tree, ["storage"], file).error(
            "'access_key' and 'secret_key' go together. Run `jobkit login`."
        )
    return ProfileFile.model_construct(
        backend=spec.backend,
        bucket=_bucket(spec.bucket, locate(tree, ["bucket"], file)) if spec.bucket else None,
        storage=storage.model_copy(update=_with_full_paths(dict(storage), file.folder)),
        options={name: _with_full_paths(values, file.folder) for name, values in options.items()},
        price=spec.price,
    )


def write_profile(path: Path, values: dict[str, Any]) -> None:
    """Replace the file whole, so that others can at no moment read it. A link to it stays a link."""
    document = {"format": FORMAT} | {key: value for key, value in values.items() if key != "format"}
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "w", encoding="utf-8", newline="\n") as file:
            system.make_private(draft)
            yaml.safe_dump(document, file, allow_unicode=True, sort_keys=False, width=1 << 20)
        system.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _refuse_garbled_keys(tree: Tree, file: Origin) -> None:
    storage = tree.get("storage")
    # A slip such as `secret_key VALUE` makes the value part of a name, which must not be shown.
    for key in [*tree, *(storage if isinstance(storage, dict) else ())]:
        if not re.fullmatch(r"[\w.-]{1,19}", key):
            raise locate(tree, [key] if key in tree else ["storage", key], file).error(
                "this line does not start with a known key. Write `key: value`."
            )


def _bucket(text: str, origin: Origin) -> str:
    if re.match(r"(obs|s3)[:：]", text) and "://" not in text:
        raise origin.error("write the bucket as obs://BUCKET/FOLDER or s3://BUCKET/FOLDER.")
    try:
        return location.parse(text if "://" in text else str(local_path(text, origin.folder))).url
    except UsageError as error:
        raise origin.error(str(error)) from None


def _with_full_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    files = ("ca_file", "credentials_file", "job_keys_file")
    return {
        key: str(local_path(value, folder)) if value and key in files else value
        for key, value in values.items()
    }

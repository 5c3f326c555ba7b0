"""Finds the pip-requirements.txt that ModelArts would install, and makes it the job's `packages`."""

from __future__ import annotations

import dataclasses
import hashlib
import posixpath
from pathlib import Path

from jobkit.backends.base import Backend
from jobkit.client.jobfile.ma_cli import CODE_INPUT, PIP_REQUIREMENTS, installed_by_platform
from jobkit.model.resolved_job import ResolvedJob
from jobkit.runstore.checkpoints import inside
from jobkit.staging.cache.datasets import cache_root


def with_pip_requirements(job: ResolvedJob, code: Path | None, backend: Backend) -> ResolvedJob:
    """Add the code folder's list to a job that names no packages. The platform sees only jobkit's own folder."""
    if job.packages:
        return job
    if CODE_INPUT in job.inputs:
        return dataclasses.replace(job, packages=_fetch_lists(job, backend))
    if backend.installs_pip_requirements and code and (code / PIP_REQUIREMENTS).is_file():
        return dataclasses.replace(job, packages=[PIP_REQUIREMENTS])
    return job


def _fetch_lists(job: ResolvedJob, backend: Backend) -> list[str]:
    """Download the lists of an ma-cli job whose code is in the bucket, with the files that they may name."""
    storage, url = backend.storage, job.inputs[CODE_INPUT].source.rstrip("/")
    folder = cache_root() / "jobkit" / "pip-requirements" / hashlib.sha256(url.encode()).hexdigest()[:16]
    keys = [info.key for info in storage.list(url) if info.key.endswith((".txt", ".whl"))]
    lists = installed_by_platform(keys, " ".join(job.run))
    text = b"".join(storage.read_bytes(f"{url}/{key}") for key in lists)
    for key in keys:
        if key in lists or posixpath.basename(key).encode() in text:
            storage.download_file(f"{url}/{key}", inside(folder, key))
    return [str(folder / key) for key in lists]

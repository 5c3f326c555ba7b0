"""The secrets that a job needs, and those that must not be stored with it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from jobkit import system
from jobkit.client.config.session import Session
from jobkit.client.jobfile.checks import SHORTEST_SECRET
from jobkit.errors import UsageError
from jobkit.model.resolved_job import ResolvedJob
from jobkit.storage.keys import read_keys
from jobkit.storage.settings import KEY_VARIABLES, SECRET_VARIABLES


def secret_values(session: Session, job: ResolvedJob) -> dict[str, str]:
    """Read the job's `secrets` from the environment. One that is not set is an error.

    A storage key brings the rest of its set. If the environment has none, the job gets the keys that jobkit uses.
    """
    values = {name: os.environ.get(name, "") for name in job.secrets}
    for scheme, names in KEY_VARIABLES.items():
        if values.keys() & names:
            keys = [os.environ.get(name, "") for name in names]
            if not any(keys):
                own = _job_keys_files(job)
                found = read_keys(own[0]) if own else session.profile.storage.access(scheme).keys
                keys = [found.access_key, found.secret_key, found.session_token]
            values.update((name, value) for name, value in zip(names, keys, strict=True) if value)
    missing = [name for name, value in values.items() if not value]
    if missing:
        raise UsageError(
            f"The job's secret {', '.join(missing)} is not set here. "
            f"Run: {system.SET_VARIABLE.format(missing[0])}"
        )
    if job.notify.webhook and not re.fullmatch(r"https?://[!-~]+", values[job.notify.webhook].strip()):
        raise UsageError(
            f"{job.notify.webhook} does not hold a webhook's address. Set it to the whole URL, from https:// on."
        )
    return values


def known_secrets(session: Session, job: ResolvedJob) -> dict[str, str]:
    """Every value that must stay out of the bucket, under a name that a message may show."""
    settings = session.profile.storage
    named = {name: os.environ.get(name) for name in (*job.secrets, *SECRET_VARIABLES)}
    named.update(
        {"the profile's secret key": settings.secret_key, "the profile's token": settings.session_token}
    )
    for path in key_files(session, job):
        with suppress(UsageError):  # whoever needs the file says what is wrong with it
            keys = read_keys(path, settings.aws_profile or "default")
            named.update({f"the key in {path}": keys.secret_key, f"the token in {path}": keys.session_token})
    return {name: value for name, value in named.items() if value and len(value) >= SHORTEST_SECRET}


def key_files(session: Session, job: ResolvedJob) -> list[str]:
    """The files on this machine that hold keys for the job."""
    named = [session.profile.storage.credentials_file, os.environ.get("JOBKIT_CREDENTIALS_FILE")]
    return [os.path.expanduser(path) for path in [*named, *_job_keys_files(job)] if path]


def refuse_secrets_in(job: ResolvedJob, hidden: Mapping[str, str]) -> None:
    """Raise UsageError if the job's settings hold one of these values."""
    text = json.dumps(dataclasses.asdict(job))
    for name, value in hidden.items():
        if json.dumps(value)[1:-1] in text:
            raise UsageError(
                f"The job holds the value of {name}, and the job is stored in the bucket. "
                "List the variable under 'secrets' and read it from the environment."
            )


def _job_keys_files(job: ResolvedJob) -> list[str]:
    return [options["job_keys_file"] for options in job.options.values() if options.get("job_keys_file")]

"""Fills the code folder that ModelArts downloads into each pod: boot files, channels and the job's keys."""

from __future__ import annotations

import dataclasses
import re
import tempfile
from pathlib import Path

from jobkit.agent.modelarts.download_checks import FOR_PODS, CheckableContents
from jobkit.agent.modelarts.launch import HISTORY_CHANNEL, KEY_VARIABLE, RECORDS_FOLDER, Channel, Launch, seal
from jobkit.agent.platform import LAUNCH_FILE
from jobkit.backends.base import Payload, Request, merge_native, seconds_left, storage_schemes
from jobkit.backends.modelarts import request as bodies
from jobkit.backends.modelarts.carrying import prepare_history, prepare_share
from jobkit.backends.modelarts.connection import own_keys
from jobkit.errors import UsageError
from jobkit.model import records
from jobkit.model.manifest import Manifest
from jobkit.model.run import Run
from jobkit.model.sweep import Sweep, sweep_url
from jobkit.runstore.agreement import agreed_checkpoint, fetch_agreed
from jobkit.runstore.checkpoints import CheckpointStore, split_run_url
from jobkit.runstore.history import read_record
from jobkit.runstore.winner import source_of
from jobkit.staging.contents import save, single_file
from jobkit.storage.api import Storage
from jobkit.storage.location import parse
from jobkit.storage.settings import StorageSettings
from jobkit.units import format_duration, format_size

_STRICTEST_CODE_LIMIT = 128_000_000  # other installs allow 5 GB

_USUAL_RUN_SECONDS = 24 * 3600


def upload_launch_files(
    request: Request, payload: Payload, storage: Storage, settings: StorageSettings
) -> Request:
    """Upload what the pods need, and return the request as it is to be sent."""
    run, folder = payload.run, bodies.launch_folder(payload.run)
    routes = bodies.routes(run)
    plain, keys = _key_variables(payload, settings) if "keys" in routes else ({}, {})
    channels = [_narrowed(channel, run, storage) for channel in bodies.input_channels(run)]
    launch = Launch(
        run.url,
        run.submission.number,
        routes,
        run.job.resources.nodes,
        run.job.timeouts.join,
        bodies.uses_boot_file(run),
        plain,
        channels,
        bodies.has_secrets(run),
        bool(run.trials),
    )
    for name, content in {**payload.boot_files(), LAUNCH_FILE: records.dump(launch)}.items():
        storage.write_bytes(f"{folder}/{name}", content)
    if "channels" in routes:
        _copy_bundle(payload, storage, folder)
        for source in {item.source for item in run.job.inputs.values() if item.mode == "copy"}:
            _copy_sweep_listing(run, source, storage, folder)
        for name in bodies.url_inputs(run):
            payload.notify(
                f"Input '{name}' is passed as a URL, which the script can read only if the image has moxing."
            )
        settled = {channel.name: bodies.channel_entry(channel) for channel in channels}
        inputs = [settled.get(entry.get("name"), entry) for entry in request["algorithm"].get("inputs", [])]
        request = merge_native(request, {"algorithm": {"inputs": inputs}})
    if bodies.is_sealed(run):
        sealed = seal({**keys, **payload.secrets})
        storage.write_bytes(f"{folder}/{sealed.file_name}", sealed.content)
        request = merge_native(request, {"algorithm": {"environments": {KEY_VARIABLE: sealed.key}}})
    _make_log_folder(run, storage)
    return request


def _narrowed(channel: Channel, run: Run, storage: Storage) -> Channel:
    """Point a channel at just what the job needs, now that the bucket can be asked."""
    if channel.name == HISTORY_CHANNEL:
        return Channel(channel.name, (prepare_share if run.trials else prepare_history)(run, storage))
    sources = [item.source for item in run.job.inputs.values() if item.is_from_run]
    wanted = [source for source in sources if bodies.checkpoints_url(run, source) == channel.url]
    if wanted:
        return Channel(channel.name, _pin_checkpoints(run, wanted, storage))
    if channel.url.endswith("/"):
        return channel
    if single_file(storage, channel.url) is None:
        return Channel(channel.name, channel.url + "/")
    # A channel for a folder is the safer kind, and a file that jobkit uploaded is alone in its folder.
    upload = re.fullmatch(
        re.escape(run.paths.bucket) + r"/inputs/[0-9a-f]+-file/", channel.url.rpartition("/")[0] + "/"
    )
    return Channel(channel.name, upload[0]) if upload else channel


def _pin_checkpoints(run: Run, sources: list[str], storage: Storage) -> str:
    """Copy the records that say which checkpoints of one run are meant, and return the folder of their files."""
    meant = {
        name: source_of(storage, run, item.source)
        for name, item in run.job.inputs.items()
        if item.source in sources
    }
    other = next(iter(meant.values()))[0]
    store = CheckpointStore(storage, other)

    def choose(name: str, selector: str) -> Manifest:
        shared = run.sweep_listing(run.job.inputs[name].source, "checkpoint")
        return agreed_checkpoint(storage, shared, store, selector) if shared else store.choose(selector)[0]

    manifests = [
        read_record(storage, Manifest, run.listing(name))  # which an earlier attempt has chosen
        or choose(name, selector)
        for name, (_, selector) in meant.items()
    ]
    copies = {other.paths.record: records.dump(other)}
    url = sweep_url(run.paths.bucket, split_run_url(sources[0])[0])
    if sweep := read_record(storage, Sweep, url):  # the node is to find the same winner
        copies[url] = records.dump(dataclasses.replace(sweep, runs=[other.id], points=[]))
    copies.update((store.manifest_url(manifest), records.dump(manifest)) for manifest in manifests)
    for url, content in copies.items():
        storage.write_bytes(f"{bodies.launch_folder(run)}/{RECORDS_FOLDER}/{parse(url).key}", content)
    folders = {file.key.partition("/")[0] for manifest in manifests for file in manifest.files}
    return f"{store.url}/{folders.pop()}/" if len(folders) == 1 else f"{store.url}/"


def _copy_sweep_listing(run: Run, source: str, storage: Storage, folder: str) -> None:
    """Give a trial or a worker what its sweep's source held when the first of them was handed over."""
    shared = run.sweep_listing(source, FOR_PODS)
    # An uploaded input never changes.
    is_upload = re.match(re.escape(run.paths.bucket) + r"/inputs/[0-9a-f]{32}\b", source)
    if not shared or is_upload or source.startswith("run://"):
        return
    with tempfile.TemporaryDirectory(prefix="jobkit-listing-") as scratch:
        path = Path(scratch, shared.rpartition("/")[2])
        fetch_agreed(
            storage, shared, path, lambda: save(CheckableContents(storage, source), path, lambda _: None)
        )
        storage.upload_file(path, f"{folder}/{path.name}")


def _copy_bundle(payload: Payload, storage: Storage, folder: str) -> None:
    run, size = payload.run, 0
    archives = {"bundle.tar.gz": run.paths.code(run.code)}
    if run.packages:
        archives["packages.tar.gz"] = run.paths.packages(run.packages)
    with tempfile.TemporaryDirectory(prefix="jobkit-bundle-") as scratch:
        for name, url in archives.items():
            storage.download_file(url, Path(scratch, name))
            size += storage.upload_file(Path(scratch, name), f"{folder}/{name}").size
    if size > _STRICTEST_CODE_LIMIT:
        payload.notify(
            f"The code and its packages come to {format_size(size)}, and some installs take only 128 MB. "
            "With options.modelarts.storage=moxing that limit does not apply."
        )


def _make_log_folder(run: Run, storage: Storage) -> None:
    url = bodies.options_of(run).get("log_export")
    if url and url.startswith(("obs://", "s3://")) and next(storage.list(url), None) is None:
        storage.write_bytes(
            f"{url.rstrip('/')}/README.txt", b"ModelArts exports its logs of jobkit's runs here.\n"
        )


def check_job_keys(run: Run, settings: StorageSettings) -> str:
    """Check the keys that `storage: keys` gives the nodes: raise if unusable, return a warning if unwise."""
    keys = own_keys(_job_settings(run, settings))
    if not keys.session_token:
        return (
            "The job gets permanent keys, which whoever may both see the job and read its bucket can recover. "
            "Prefer temporary ones, in options.modelarts.job_keys_file."
        )
    left = seconds_left(keys)
    if left is None:
        return (
            "The job gets temporary keys of unknown lifetime. Once they lapse, it can store nothing. "
            "Use keys that outlast the job."
        )
    if left <= 0:
        raise UsageError(f"The keys for the job lapsed {format_duration(-left)} ago. Renew them.")
    if left < (run.job.resources.max_time or _USUAL_RUN_SECONDS):
        return (
            f"The job's keys lapse in {format_duration(left)}, perhaps before it ends. It can then store nothing. "
            "Use keys that outlast the job."
        )
    return ""


def _key_variables(payload: Payload, settings: StorageSettings) -> tuple[dict[str, str], dict[str, str]]:
    """Return the plain and the secret variables that give the nodes their keys."""
    warning = check_job_keys(payload.run, settings)
    if warning:
        payload.notify(warning)
    plain, secret = _job_settings(payload.run, settings).environment(storage_schemes(payload.run))
    return {name: value for name, value in plain.items() if not name.endswith("_FILE")}, secret


def _job_settings(run: Run, settings: StorageSettings) -> StorageSettings:
    file = bodies.options_of(run).get("job_keys_file")
    if not file:
        return settings
    return dataclasses.replace(
        settings, access_key=None, secret_key=None, session_token=None, credentials_file=file
    )

"""The client's part in the channels route: what a pod downloads of its run, and deleting for the nodes."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from jobkit.agent.modelarts.channels import NOT_CARRIED
from jobkit.agent.modelarts.launch import CARRIED_FOLDER, DIRECT_FILE, PRUNING_FOLDER, Removals, receipt_path
from jobkit.agent.modelarts.pruning import needless_for_a_new_pod
from jobkit.errors import CorruptError, NotFoundError
from jobkit.model import records
from jobkit.model.manifest import Manifest
from jobkit.model.run import Run, RunPaths
from jobkit.runstore import choosing
from jobkit.runstore.checkpoints import PARALLEL_FILES, CheckpointStore
from jobkit.runstore.history import History, load_neighbour, read_record
from jobkit.storage.api import Storage
from jobkit.storage.pool import map_in_threads


def carried_url(run: Run) -> str:
    """Return the folder in which the nodes keep a second copy of what a new pod needs."""
    return f"{run.url}/{CARRIED_FOLDER}"


def prepare_history(run: Run, storage: Storage) -> str:
    """Return the folder that this submission's pods are to download, after adding the client's records to it."""
    carried = carried_url(run)
    if run.submission.first_attempt > 1 and not storage.stat(RunPaths(carried).record):
        return f"{run.url}/"  # release 0.1.0 began it
    for info in storage.list_folder(run.url)[1]:
        storage.write_bytes(f"{carried}/{info.key}", storage.read_bytes(f"{run.url}/{info.key}"))
    if not storage.is_folder(RunPaths(carried).attempts):
        return f"{carried}/"  # no attempt has begun, or the image has moxing
    saves = choosing.for_attempt(CheckpointStore(storage, run).manifests(unconfirmed=True), run.submissions)
    sizes = _sizes(storage, RunPaths(carried).checkpoints)
    needed = [save for save in saves if save.id in (saves[0].id, *saves[0].named, *saves[0].spared)]
    is_carried = all(_is_stored(save, sizes) and sizes.get(f"{save.id}.json") for save in needed)
    return f"{carried}/" if is_carried else f"{run.url}/"  # as after `resume --from` an old save


def prepare_share(worker: Run, storage: Storage) -> str:
    """Return the folder that a worker's pods are to download, after putting each trial's past into it."""
    carried = carried_url(worker)

    def add(trial_id: str) -> None:
        trial = load_neighbour(storage, worker, trial_id)
        for path in _needed_of_past(trial, storage):
            _copy(storage, f"{trial.url}/{path}", f"{carried}/{trial_id}/{path}")
        copy = RunPaths(f"{carried}/{trial_id}")
        if History(storage, trial).cancel_requested():
            _copy(storage, trial.paths.cancel(trial.submission.number), copy.cancel(trial.submission.number))
        storage.write_bytes(copy.record, records.dump(trial))

    map_in_threads(add, worker.trials, PARALLEL_FILES)
    storage.write_bytes(RunPaths(f"{carried}/{worker.id}").record, records.dump(worker))
    return f"{carried}/"


def is_direct(worker: Run, storage: Storage) -> bool:
    """Whether the worker has found moxing in its image, and so leaves its channels unused."""
    return storage.stat(f"{worker.url}/{DIRECT_FILE}") is not None


def has_receipts(worker: Run, trial: str, storage: Storage) -> bool:
    """Whether every node of the worker has seen the trial's files uploaded."""
    nodes = range(worker.job.resources.nodes)
    receipts = (storage.stat(f"{carried_url(worker)}/{receipt_path(trial, node)}") for node in nodes)
    return all(receipt and receipt.size for receipt in receipts)


def tidy_after_worker(worker: Run, storage: Storage) -> None:
    """Like `tidy_after_nodes`, for each trial. The receipts stay, and a retry takes its past from the trial."""
    for name in set(storage.list_folder(carried_url(worker))[0]) & set(worker.trials):
        carried = f"{carried_url(worker)}/{name}"
        with suppress(NotFoundError):  # it has been removed
            trial = load_neighbour(storage, worker, name)
            if trial.submission.worker == worker.id:
                _rescue_outputs(trial, carried, storage)
                tidy_after_nodes(trial, storage)
        storage.delete_folder(carried)


def tidy_after_nodes(run: Run, storage: Storage) -> None:
    """Once the platform has ended the job, delete what the nodes could at best empty."""
    removed = _removable(run, storage)
    manifests = {path for path in removed if path.count("/") == 1}
    for paths in (manifests, removed - manifests):  # so that no manifest outlives its files
        urls = [f"{root}/{path}" for path in paths for root in (run.url, carried_url(run))]
        map_in_threads(storage.delete, urls, PARALLEL_FILES)
    storage.delete_folder(f"{run.url}/{PRUNING_FOLDER}")
    if History(storage, run).succeeded():
        _rescue_outputs(run, carried_url(run), storage)
        storage.delete_folder(carried_url(run))


def _removable(run: Run, storage: Storage) -> set[str]:
    """Return what retention has deleted, where the newer saves have arrived. A pod may have died before that."""
    folder = f"{run.url}/{PRUNING_FOLDER}"
    names = [info.key.removesuffix(".json") for info in storage.list(folder)]
    attempts = sorted((int(name) for name in names if name.isdigit()), reverse=True)
    if not attempts:
        return set()
    sizes = _sizes(storage, run.paths.checkpoints)
    stored = {save.id for save in CheckpointStore(storage, run).manifests() if _is_stored(save, sizes)}
    removed: set[str] = set()
    for attempt in attempts:
        with suppress(CorruptError):  # it was uploaded while it was written
            note = read_record(storage, Removals, f"{folder}/{attempt}.json")
            if note and all(save in stored or f"checkpoints/{save}.json" in removed for save in note.kept):
                removed.update(note.removed)
    return removed


def _rescue_outputs(run: Run, carried_folder: str, storage: Storage) -> None:
    """Store the outputs of which a lost pod had uploaded only the second copy."""
    carried = RunPaths(carried_folder).output
    stored = {info.key: info for info in storage.list(run.paths.output)}
    for info in storage.list(carried):
        own = stored.get(info.key)
        if own is None or (own.size != info.size and own.modified <= info.modified):
            _copy(storage, f"{carried}/{info.key}", f"{run.paths.output}/{info.key}")


def _needed_of_past(trial: Run, storage: Storage) -> list[str]:
    """Return the paths in a retried trial's folder that a pod must have to go on with it."""
    before = trial.submissions[-2].worker if trial.submission.first_attempt > 1 else None
    if trial.submission.first_attempt == 1 or (
        before and is_direct(load_neighbour(storage, trial, before), storage)
    ):
        return []
    saves = CheckpointStore(storage, trial).manifests(unconfirmed=True)
    needless = needless_for_a_new_pod(saves, trial, trial.submission.first_attempt - 1)
    return [
        info.key
        for info in storage.list(trial.url)
        if info.key.startswith(("attempts/", "checkpoints/", "listings/", "links-", "output/"))
        and not NOT_CARRIED.match(info.key)
        and info.key.removeprefix("checkpoints/") not in needless
    ]


def _copy(storage: Storage, source: str, target: str) -> None:
    with tempfile.TemporaryDirectory(prefix="jobkit-copy-") as scratch:
        storage.download_file(source, Path(scratch, "file"))
        storage.upload_file(Path(scratch, "file"), target)


def _is_stored(manifest: Manifest, sizes: Mapping[str, int]) -> bool:
    return all(sizes.get(file.key) == file.size for file in manifest.objects)


def _sizes(storage: Storage, url: str) -> dict[str, int]:
    return {info.key: info.size for info in storage.list(url)}

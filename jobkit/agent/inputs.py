"""Puts a job's code and inputs on this node."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Callable

from jobkit.agent.context import AttemptContext
from jobkit.agent.listings import agree_on_listing, explaining_changes, match_to_listing
from jobkit.agent.packages import install_packages, return_wheels_to_code
from jobkit.agent.sharing import can_share, read_checkpoint_together, read_together
from jobkit.errors import JobkitError, StagingError
from jobkit.model import records
from jobkit.model.manifest import Manifest
from jobkit.model.resolved_job import Input
from jobkit.runstore.agreement import agreed_checkpoint
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.runstore.history import read_record
from jobkit.runstore.winner import source_of
from jobkit.staging.cache.datasets import cache_root
from jobkit.staging.cache.loans import ATTEMPT_LOCK, Borrower
from jobkit.staging.cache.seeding import Seed, has_copy, take_seed
from jobkit.staging.cache_target import dataset_folder
from jobkit.staging.contents import BATCH, SavedContents, base_of
from jobkit.staging.locks import try_lock
from jobkit.staging.packs.index import INDEX
from jobkit.staging.placeholders import POINTER_SIZES, refuse_pointer_file
from jobkit.staging.sync import SyncOptions, sync
from jobkit.storage.api import Storage
from jobkit.storage.location import parse
from jobkit.storage.progress import Meter


def stage_code(context: AttemptContext) -> None:
    """Unpack the job's code on this node, and install its packages."""
    run = context.run
    bundle = wheels = _fetch_archive(context, "bundle.tar.gz", run.paths.code(run.code))
    context.workspace.unpack_code(bundle)
    if run.packages:
        wheels = _fetch_archive(context, "packages.tar.gz", run.paths.packages(run.packages))
        return_wheels_to_code(bundle, wheels, context.workspace.code)
    if run.job.packages:
        _stage_packages(context, wheels)


def stage_inputs(context: AttemptContext, in_use: ExitStack) -> dict[str, str]:
    """Stage every input and return their paths. They, and what the script stages, are lent until `in_use` closes."""
    lock = try_lock(str(context.workspace.control / ATTEMPT_LOCK))
    if lock:
        in_use.enter_context(lock)
    inputs = context.run.job.inputs
    provided = {name: context.platform.provided_input(name, item) for name, item in inputs.items()}
    listings = {
        name: agree_on_listing(context, name, provided[name])
        for name, item in inputs.items()
        if item.mode == "copy" and not item.is_from_run
    }
    paths = {}
    for name, item in inputs.items():
        if item.is_from_run:
            paths[name] = _stage_checkpoint(context, name, item.source)
        elif name in listings:
            stage = functools.partial(_stage_listed, context, name, provided[name], listings[name], in_use)
            if provided[name] is None and _is_shared(context, item, listings[name]):
                paths[name] = _stage_together(context, name, listings[name], stage)
            else:
                paths[name] = context.interruptibly(functools.partial(stage, context.storage))
        elif item.mode == "url":
            paths[name] = item.source
        else:
            paths[name] = str(parse(item.source).path)
            if not os.path.exists(paths[name]):
                raise StagingError(
                    f"Input '{name}': node {context.node} does not see {paths[name]}. Is it mounted?"
                )
    return paths


def _is_shared(context: AttemptContext, item: Input, listed: SavedContents) -> bool:
    """The shares of a split input have no bytes in common, unless they lie in one archive or pack."""
    first_keys = (info.key for info in itertools.islice(listed.objects(), BATCH))
    return can_share(context, item.source) and bool(not item.split or listed.name or INDEX in first_keys)


def _stage_together(
    context: AttemptContext, name: str, listed: SavedContents, stage: Callable[[Storage], str]
) -> str:
    """Nodes with a cached copy bring that up to date first, and one of them hands it to those with none."""
    item, root = context.run.job.inputs[name], str(cache_root())
    dataset = dataset_folder(root, parse(item.source).address, _options(context, item))
    base = base_of(item.source, listed.name)

    def together(tag: str, work: Callable[[Storage], str]) -> str:
        urls = (base + info.key for info in listed.objects())
        return read_together(context, f"{tag} {name}", urls, work, overlaps=item.split)

    cached = context.gather(f"cached {name}", has_copy(dataset) and not item.split)
    if len(set(cached.values())) == 1:
        return together("input", stage)
    path = together("update", stage if cached[context.node] else lambda _: "")
    _hand_on_copy(context, name, dataset, min(node for node in cached if cached[node]), path)
    return together("input", (lambda _: path) if path else stage)


def _hand_on_copy(context: AttemptContext, name: str, dataset: str, giver: int, path: str) -> None:
    """Give the giver's copy to each node that has no `path` yet. Where that fails, the bucket serves instead."""
    url, seed = f"the cached copy of {name}", None
    if context.node == giver:
        try:
            seed = context.interruptibly(lambda: Seed(dataset, path))
        except (JobkitError, OSError) as error:
            context.notify(
                f"The bucket serves input '{name}', as node {giver} cannot hand on its copy: {error}"
            )
    index_size = context.gather(f"seed {name}", seed and seed.index_size)[giver]

    def take(storage: Storage) -> None:
        try:
            if index_size and not path and storage.relay:
                take_seed(storage, url, index_size, str(cache_root()), dataset, Meter(name, context.show))
        except (JobkitError, OSError) as error:
            context.notify(
                f"Node {context.node} reads input '{name}' from the bucket, as it could not take the copy "
                f"that node {giver} has cached: {error}"
            )

    read_together(context, f"seed {name}", [url], take, {url: seed.read} if seed else {})


def _stage_listed(
    context: AttemptContext,
    name: str,
    provided: Input | None,
    listed: SavedContents,
    in_use: ExitStack,
    storage: Storage,
) -> str:
    item = context.run.job.inputs[name]
    with explaining_changes(context, name):
        if provided is None:
            path = _stage_data(context, name, item, listed, in_use, storage)
        else:
            match_to_listing(context, name, provided.source, listed)
            is_ready = provided.mode == "in-place"
            path = (
                provided.source if is_ready else _stage_data(context, name, provided, None, in_use, storage)
            )
    for key, size, _, _ in listed.objects():
        if size in POINTER_SIZES:
            file = os.path.join(path, key) if os.path.isdir(path) else path
            if os.path.isfile(file):
                refuse_pointer_file(file, base_of(item.source, listed.name) + key)
    return path


def _fetch_archive(context: AttemptContext, name: str, url: str) -> Path:
    """The platform may have brought it along with the boot file."""
    path = context.platform.boot_folder / name
    if not path.exists():
        path = context.workspace.control / name
        if can_share(context, url):
            read_together(context, name, [url], lambda storage: storage.download_file(url, path))
        else:
            context.interruptibly(lambda: context.storage.download_file(url, path))
    return path


def _stage_packages(context: AttemptContext, wheels: Path) -> None:
    """The ranks inherit the agent's variables, in which an earlier attempt's folders may still stand."""
    folder = context.workspace.control / "packages"
    folders = context.interruptibly(lambda: install_packages(wheels, folder, context.notify))
    for variable, first in folders.items():
        entries = os.environ.get(variable, os.defpath if variable == "PATH" else "").split(os.pathsep)
        kept = [entry for entry in entries if entry and context.workspace.folder not in Path(entry).parents]
        os.environ[variable] = os.pathsep.join([str(first), *kept])


def _options(context: AttemptContext, item: Input) -> SyncOptions:
    return SyncOptions(
        extract=item.extract,
        nested=item.nested,
        encoding=item.encoding,
        include=item.include,
        exclude=item.exclude,
        split=(context.node, context.peers.nodes) if item.split else None,
        verify=item.verify,
    )


def _stage_data(
    context: AttemptContext,
    name: str,
    item: Input,
    listed: SavedContents | None,
    in_use: ExitStack,
    storage: Storage,
) -> str:
    result = sync(
        item.source,
        None,
        _options(context, item),
        storage=storage,
        listed=listed,
        borrower=Borrower(context.run.id),
        copier=True,
        on_progress=lambda progress: context.show(dataclasses.replace(progress, label=name)),
        on_notice=context.notify,
    )
    in_use.callback(result.release)
    summary: dict[str, object] = {
        "files": result.files,
        "bytes": result.bytes,
        "copied_files": result.copied_files,
    }
    source = context.run.job.inputs[name].source
    # A share, or the platform's copy, says nothing of the source.
    if not item.split and item.source == source:
        summary["fingerprint"] = result.fingerprint
    context.status.inputs = {**context.status.inputs, name: {"source": source, **summary}}
    return str(result.path)


def _stage_checkpoint(context: AttemptContext, name: str, source: str) -> str:
    """Node 0 says which checkpoint is meant, since "latest" can change between nodes and between attempts."""
    other, selector = context.interruptibly(lambda: source_of(context.storage, context.run, source))
    store = CheckpointStore(context.storage, other)

    def choose_once() -> Manifest:
        chosen = read_record(context.storage, Manifest, context.run.listing(name))
        if chosen is None:
            shared = context.run.sweep_listing(source, "checkpoint")
            if shared and context.platform.shares_bucket():
                chosen = agreed_checkpoint(context.storage, shared, store, selector)
            else:  # a pod that cannot read the bucket was given only the one that its sweep agreed on
                chosen = store.choose(selector)[0]
            context.require_current()
            context.storage.write_bytes(context.run.listing(name), records.dump(chosen))
        return chosen

    own = None if context.node else dataclasses.asdict(context.interruptibly(choose_once))
    manifest = records.from_dict(Manifest, context.gather(f"input {name}", own)[0])
    folder = context.workspace.control / "inputs" / name

    def fetch(storage: Storage) -> Path:
        return CheckpointStore(storage, other).fetch(
            manifest, folder, context.byte_counter(name, manifest.bytes)
        )

    with explaining_changes(context, name):
        path = read_checkpoint_together(context, f"input {name}", store, manifest, fetch)
    summary = {"files": len(manifest.files), "bytes": manifest.bytes, "copied_files": len(manifest.files)}
    context.status.inputs = {
        **context.status.inputs,
        name: {"source": f"run://{other.id}/{manifest.id}", **summary},
    }
    return str(path)

"""Gives every node the same newest checkpoint that verifies, and its earlier outputs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from jobkit import records
from jobkit.agent.context import AttemptContext
from jobkit.agent.handover import share
from jobkit.agent.output_tree import OutputTree, is_scratch
from jobkit.agent.parallel import in_parallel
from jobkit.agent.series import in_incomplete_folders, save_folder
from jobkit.checkpoints import CheckpointStore, inside
from jobkit.errors import CorruptError, NotFoundError, StorageError
from jobkit.manifest import Manifest, attempt_of
from jobkit.run import NODE_FOLDER_PREFIX
from jobkit.units import count

_OLDER_FILES_BYTES = 2 << 30


@dataclass(frozen=True)
class Restored:
    path: Path | None = None
    placed: set[str] = field(default_factory=set)
    committed: list[Manifest] = field(default_factory=list)  # less the damaged
    damaged: list[Manifest] = field(default_factory=list)


class Restorer:
    """Downloads go to a folder of this attempt and move into the output folder once verified."""

    def __init__(self, context: AttemptContext, tree: OutputTree) -> None:
        self._context = context
        self._tree = tree
        self._store = CheckpointStore(context.storage, context.run)
        self._incoming = context.workspace.control / "incoming"
        self._placed: set[str] = set()
        self._damaged: set[str] = set()

    def restore(self) -> Restored:
        context = self._context
        if context.attempt == 1:
            return Restored()
        committed = context.interruptibly(lambda: self._store.manifests(self._passed_over))
        candidates = self._candidates(committed)
        chosen = self._agree_on_newest(candidates)
        if chosen:
            context.status.resumed_from = chosen.name
            context.interruptibly(lambda: self._fetch_companions(candidates, chosen))
        else:
            context.notify("There is no checkpoint to resume from: starting from the beginning.")
        context.interruptibly(self._fetch_outputs)
        self._set_aside_uncommitted(chosen.created if chosen else context.run.created)
        if context.node == 0 and context.platform.shares_bucket():
            context.interruptibly(self._remove_leftovers)
        return Restored(
            inside(self._tree.folder, chosen.entry) if chosen else None,
            self._placed,
            [manifest for manifest in committed if manifest.id not in self._damaged],
            [manifest for manifest in committed if manifest.id in self._damaged],
        )

    def _candidates(self, committed: list[Manifest]) -> list[Manifest]:
        submission = self._context.run.submission
        wanted = [
            manifest
            for manifest in committed
            if manifest.attempt >= submission.first_attempt
            or manifest.id <= (submission.resume_from or manifest.id)
        ]
        incomplete = {manifest.id for manifest in in_incomplete_folders(wanted)}
        if wanted and wanted[0].id in incomplete:
            self._context.notify(
                f"Passed over {save_folder(wanted[0].entry)}, which lacks some of its files."
            )
        return [manifest for manifest in wanted if manifest.id not in incomplete]

    def _agree_on_newest(self, candidates: list[Manifest]) -> Manifest | None:
        context = self._context
        for turn in itertools.count():
            own = max(
                (m for m in candidates if m.id not in self._damaged), key=self._preference, default=None
            )
            offers = context.gather(f"offer {turn}", self._preference(own) if own else [])
            offerer = max(sorted(offers), key=lambda node: list(offers[node]))
            if not offers[offerer]:
                break
            sent = dataclasses.asdict(own) if own and offerer == context.node else None
            chosen = records.from_dict(Manifest, context.gather(f"manifest {turn}", sent)[offerer])
            if not context.platform.shares_bucket():
                share(context, chosen, turn)
            problem = context.interruptibly(functools.partial(self._download, chosen))
            problems = list(filter(None, context.gather(f"verified {turn}", problem).values()))
            if not problems:
                self._place()
                return chosen
            self._pass_over(chosen, problems[0])
        return None

    def _preference(self, manifest: Manifest) -> tuple[bool, bool, bool, str]:
        # Once a script commits, a file that was merely seen may be one shard of many. A best.pt is
        # saved after last.pt, and often holds the weights alone.
        submission = self._context.run.submission
        asked_for = manifest.id == submission.resume_from or manifest.attempt >= submission.first_attempt
        is_best = not manifest.exact and "best" in manifest.name.lower()
        return bool(submission.resume_from) and asked_for, manifest.exact, not is_best, manifest.id

    def _fetch_companions(self, candidates: list[Manifest], chosen: Manifest) -> None:
        """The newest of each other series (a second network, other ranks' files), then what else is kept."""
        node = self._context.node
        done, left_out = {chosen.series}, 0
        room = 0 if chosen.exact or self._context.run.job.checkpoints.keep else _OLDER_FILES_BYTES
        for manifest in sorted(candidates, key=lambda m: (m.node == node, m.id), reverse=True):
            if (
                manifest.node not in (0, node)
                or manifest.exact != chosen.exact
                or manifest.id in self._damaged
            ):
                continue
            if all(file.path in self._placed for file in manifest.files):
                if manifest.series not in done and manifest.node == node:
                    self._warn_if_replaced(manifest, chosen)
                done.add(manifest.series)
                continue
            if manifest.series in done:
                if manifest.bytes >= room or save_folder(manifest.entry):
                    left_out += bool(room)
                    continue
                room -= manifest.bytes
            problem = self._download(manifest)
            if problem:
                self._pass_over(manifest, problem)
            else:
                self._place()
                done.add(manifest.series)
        if left_out:
            self._context.notify(f"Did not restore {count(left_out, 'older checkpoint')} from the bucket.")

    def _warn_if_replaced(self, own: Manifest, chosen: Manifest) -> None:
        if own.entry == chosen.entry and [f.sha256 for f in own.files] != [f.sha256 for f in chosen.files]:
            self._context.notify(
                f"Nodes {own.node} and {chosen.node} saved different files as {own.entry}, and all resume from "
                f"node {chosen.node}'s. If each needs its own, put the rank in the name."
            )

    def _fetch_outputs(self) -> None:
        """So that a script appends to its files instead of replacing them in the bucket by shorter ones."""
        context = self._context
        url = context.run.paths.node_output(context.node)
        whole_folders = {None, *map(save_folder, self._placed)}

        def wanted(key: str) -> bool:
            skeleton = len(whole_folders) > 1 and save_folder(key) not in whole_folders
            return not (
                key.startswith(NODE_FOLDER_PREFIX) or is_scratch(key) or key in self._placed or skeleton
            )

        def download(key: str) -> None:
            try:
                context.storage.download_file(f"{url}/{key}", inside(self._incoming, key))
            except (CorruptError, NotFoundError) as error:
                context.notify(f"An earlier output was not restored: {error}")

        shutil.rmtree(self._incoming, ignore_errors=True)
        in_parallel(download, [info.key for info in context.storage.list(url) if wanted(info.key)])
        self._place()

    def _set_aside_uncommitted(self, since: float) -> None:
        """An extra output folder may have outlived the last attempt, with a half-written file in it."""
        for path, state in self._tree.scan().items():
            fresh_code = (
                self._context.workspace.code.resolve() in (self._tree.folder / path).resolve().parents
            )
            saved_since = self._tree.is_checkpoint(path) and state.mtime_ns > since * 1e9
            if saved_since and path not in self._placed and not fresh_code:
                self._tree.set_aside(path)

    def _remove_leftovers(self) -> None:
        """Uploads that earlier attempts left unfinished or without a manifest cost money and serve nothing."""
        storage, url = self._context.background_storage, self._store.url
        with suppress(StorageError):  # keys that may not delete are no reason not to train
            storage.abort_uploads(url)
            storage.abort_uploads(self._context.run.paths.output)
            readable = self._store.manifests()
            if len(readable) < len(self._store.ids()):
                return  # a damaged manifest's files may still be worth something to their owner
            used = {file.key.partition("/")[0] for manifest in readable for file in manifest.files}
            for folder in storage.list_folder(url)[0]:
                if folder not in used and folder[:4].isdigit() and attempt_of(folder) < self._context.attempt:
                    storage.delete_folder(f"{url}/{folder}")

    def _download(self, manifest: Manifest) -> str:
        """Returns what is wrong with the checkpoint. An outage or a full disk raises: it says nothing of that."""
        shutil.rmtree(self._incoming, ignore_errors=True)
        try:
            self._store.fetch(
                manifest, self._incoming, self._context.byte_counter(manifest.name, manifest.bytes)
            )
        except (CorruptError, NotFoundError) as error:
            return str(error)
        return ""

    def _place(self) -> None:
        for parent, _, names in os.walk(self._incoming):
            for path in (os.path.relpath(os.path.join(parent, name), self._incoming) for name in names):
                if path not in self._placed:
                    self._context.check()
                    self._placed.add(path)
                    (self._tree.folder / path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(str(self._incoming / path), str(self._tree.folder / path))

    def _pass_over(self, manifest: Manifest, problem: str) -> None:
        self._damaged.add(manifest.id)
        self._passed_over(f"'{manifest.name}': {problem}")

    def _passed_over(self, problem: str) -> None:
        if self._context.node == 0:
            self._context.notify(f"Passed over a damaged checkpoint, {problem}")

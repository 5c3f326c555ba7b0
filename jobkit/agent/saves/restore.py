"""Puts the output folder back as it was at a whole save: on every node, the files of all nodes."""

from __future__ import annotations

import base64
import dataclasses
import functools
import itertools
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import List, Sequence

from jobkit.agent.blanks.files import fill_blanks
from jobkit.agent.context import AttemptContext
from jobkit.agent.output_tree import OutputTree
from jobkit.agent.saves.own_disk import take_from_disk
from jobkit.agent.saves.retention import series_of
from jobkit.agent.sharing import read_checkpoint_together
from jobkit.agent.shipping.outputs import fill_outputs
from jobkit.errors import CorruptError, NotFoundError, StorageError
from jobkit.model import records
from jobkit.model.file_names import (
    CODE_FOLDER,
    UNCONFIRMED_SUFFIX,
    FileName,
    holds_weights,
    is_scratch,
    read_name,
    shown,
)
from jobkit.model.manifest import Manifest, ResumePoint, Role, StoredFile, attempt_of
from jobkit.model.run import NODE_FOLDER_PREFIX, OutputLinks
from jobkit.runstore import choosing
from jobkit.runstore.checkpoints import PARALLEL_FILES, CheckpointStore, inside
from jobkit.runstore.history import read_record
from jobkit.storage.api import Storage
from jobkit.storage.disk import remove_tree
from jobkit.storage.pool import map_in_threads
from jobkit.storage.privacy import keep_private
from jobkit.units import count

_OLDER_SAVES_BYTES = 2 << 30
_PIECE_BYTES = 4 << 20


@dataclass
class Restored:
    """What an attempt starts from."""

    chosen: Manifest | None = None
    point: ResumePoint | None = None
    placed: list[Manifest] = field(default_factory=list)  # the chosen save first
    outputs: set[str] = field(default_factory=set)  # this node's plain outputs in the bucket
    links: dict[str, str] = field(default_factory=dict)
    # Only node 0 knows these three.
    known: list[Manifest] = field(default_factory=list)
    visible: list[Manifest] = field(default_factory=list)  # less those that `resume --from` left behind
    damaged: set[str] = field(default_factory=set)


@dataclass
class _Plan:
    """Node 0's word on what comes back beside the chosen save."""

    companions: List[Manifest]
    doubtful: List[str]  # the files of saves that are not whole
    save_folders: List[str]  # the families of the folders that hold saves


class Restorer:
    """Files go to a folder of this attempt, and move into the output folder once they are verified."""

    def __init__(self, context: AttemptContext, tree: OutputTree) -> None:
        self._context = context
        self._tree = tree
        self._store = CheckpointStore(context.storage, context.run)
        self._incoming = context.workspace.control / "incoming"
        self._placed: set[str] = set()
        self._restored = Restored()
        self._unreadable: list[str] = []
        self._optional: set[str] = set()  # on node 0, the companions that come back only if there is room
        self._turns = itertools.count()

    def restore(self) -> Restored:
        """Agree with the other nodes on a save, and bring it back with all that the script may need."""
        context, restored = self._context, self._restored
        if context.attempt == 1:
            return restored
        if context.node == 0:
            context.interruptibly(self._list_saves)
        context.interruptibly(self._fetch_links)
        chosen = restored.chosen = self._fetch_newest()
        plan = self._fetch_companions(chosen)
        context.interruptibly(context.workspace.drop_earlier)
        context.interruptibly(lambda: self._fetch_outputs(plan))
        self._set_aside_later_files(plan)
        self._remove_dangling_links()
        self._order_times()
        if chosen:
            context.status.restored = chosen.name
            context.workspace.answer_to_other_nodes_paths(context.peers.nodes)
            by_rank = {int(rank): str(self._tree.locate(path)) for rank, path in chosen.rank_entries.items()}
            restored.point = ResumePoint(
                str(self._tree.locate(chosen.entry)), by_rank, chosen.step, chosen.epoch
            )
        elif context.node == 0:
            context.notify(
                "There is no whole checkpoint to resume from, so training starts from the beginning."
            )
        if context.node == 0 and context.platform.shares_bucket():
            context.interruptibly(self._remove_leftovers)
        return restored

    def _list_saves(self) -> None:
        found = self._store.manifests(self._unreadable.append, unconfirmed=True)
        for problem in self._unreadable:
            self._context.notify(f"Passed over a damaged checkpoint, {problem}")
        # Commits of release 0.1.0 do not say how far they are trained, so their order stands in.
        self._restored.known = [
            dataclasses.replace(manifest, depth=len(found) - index)
            if manifest.exact and not manifest.depth
            else manifest
            for index, manifest in enumerate(found)
        ]
        self._restored.visible = choosing.visible(self._restored.known, self._context.run.submissions)

    def _fetch_newest(self) -> Manifest | None:
        candidates = iter(choosing.for_attempt(self._restored.known, self._context.run.submissions))
        while True:
            own = next(candidates, None)
            offer = self._context.gather(f"offer {next(self._turns)}", own and dataclasses.asdict(own))[0]
            manifest = offer and records.from_dict(Manifest, offer)
            if not manifest or self._fetch_on_all_nodes(manifest):
                return manifest or None

    def _fetch_companions(self, chosen: Manifest | None) -> _Plan:
        """A damaged companion, such as best.pt, changes the plan: its version before takes its place."""
        context, may_be_absent = self._context, not self._context.platform.shares_bucket()
        while True:
            own = dataclasses.asdict(self._plan(chosen)) if context.node == 0 else None
            plan = records.from_dict(_Plan, context.gather(f"companions {next(self._turns)}", own)[0])
            placed = {manifest.id for manifest in self._restored.placed}
            due = (companion for companion in plan.companions if companion.id not in placed)
            if all(self._fetch_on_all_nodes(companion, may_be_absent) or may_be_absent for companion in due):
                return plan

    def _plan(self, chosen: Manifest | None) -> _Plan:
        known = self._restored.known
        later = [m for m in known if not m.whole and (chosen is None or m.id > chosen.id)]
        return _Plan(
            self._companions(chosen) if chosen else [],
            [file.path for manifest in later for file in manifest.files if file.role is not Role.EXTRA],
            sorted(
                {read_name(f.path).unit.family for m in known for f in m.files if read_name(f.path).folder}
            ),
        )

    def _companions(self, chosen: Manifest) -> list[Manifest]:
        """The saves that the chosen one needs, the newest of each other kind, and small older ones."""
        taken = {file.path for file in chosen.files}
        kinds, room, left_out = {series_of(chosen)}, _OLDER_SAVES_BYTES, 0
        companions = []
        for manifest in self._restored.visible:
            is_new_kind = series_of(manifest) not in kinds
            weights = {file.path for file in manifest.files if file.role is Role.WEIGHTS}
            was_there = chosen.had_on_disk(manifest.id) if manifest.id < chosen.id else is_new_kind
            if (
                not manifest.whole
                or manifest.id in self._restored.damaged
                or weights <= taken
                or not was_there
            ):
                continue
            if manifest.id > chosen.id and weights & taken:
                continue  # half of it would make a mix
            if not (is_new_kind or manifest.id in (*chosen.named, *chosen.spared)):
                if manifest.bytes > room:
                    left_out += 1
                    continue
                room -= manifest.bytes
                self._optional.add(manifest.id)
            companions.append(manifest)
            kinds.add(series_of(manifest))
            taken.update(file.path for file in manifest.files)
        if left_out:
            self._context.notify(
                f"Left {count(left_out, 'older checkpoint')} in the bucket, to save time and disk."
            )
        return companions

    def _fetch_on_all_nodes(self, manifest: Manifest, may_be_absent: bool = False) -> bool:
        """Place a save's files if they verify on every node. An outage or a full disk raises instead."""
        context, turn = self._context, next(self._turns)
        files = [file for file in manifest.files_for(context.node) if file.path not in self._placed]
        if not context.platform.shares_bucket():
            share(context, manifest, turn)
        problem = self._collect(manifest, files, turn)
        problems = list(filter(None, context.gather(f"verified {turn}", problem).values()))
        if problems and may_be_absent:  # the platform brings a new node only the saves that it needs
            if context.node == 0 and manifest.id not in self._optional:
                self._restored.damaged.add(manifest.id)  # its upload may be unfinished, so it replaces none
                context.notify(
                    f"The platform did not bring checkpoint '{manifest.name}' to this node, so the script will "
                    f"not find it. To see whether the bucket has it: jobkit ckpt list {context.run.id}"
                )
            return False
        if problems:
            self._restored.damaged.add(manifest.id)
            if context.node == 0:
                context.notify(f"Passed over a damaged checkpoint, '{manifest.name}': {problems[0]}")
            return False
        for file in files:
            self._place(file.path, file.link)
        self._restored.placed.append(manifest)
        return True

    def _collect(self, manifest: Manifest, files: Sequence[StoredFile], turn: int) -> str:
        """Gather verified files in the incoming folder, from this node, another, or the bucket. Say what is wrong."""
        context, objects = self._context, [file for file in files if file.link is None]
        remove_tree(self._incoming)
        count = context.byte_counter(manifest.name, sum(file.size for file in objects))

        def target(file: StoredFile) -> Path:
            return inside(self._incoming, file.path)

        def take(file: StoredFile) -> bool:
            is_here = take_from_disk(context, file, self._tree.locate(file.path), target(file))
            count(file.size * is_here)
            return is_here

        found = context.interruptibly(lambda: map_in_threads(take, objects, PARALLEL_FILES))
        sources = {file.sha256: file for file in itertools.compress(objects, found)}
        on_disk = {digest: target(file) for digest, file in sources.items()}
        absent = [file for file, is_here in zip(objects, found) if not is_here]
        # Of equal files, one is fetched and the others are copied from it.
        missing = {file.path: file for file in absent if sources.setdefault(file.sha256, file) is file}

        def fetch(storage: Storage) -> None:
            if sum(file.size for file in absent) * 2 > shutil.disk_usage(context.workspace.folder).free:
                context.workspace.drop_earlier()
            CheckpointStore(storage, context.run).download(missing, self._incoming, count)

        def complete() -> None:
            for file in absent:
                if sources[file.sha256] is not file:
                    target(file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(target(sources[file.sha256]), target(file))
                    count(file.size)
            for file in objects:
                fill_blanks(context, target(file), file.blanks, shown(file.path))
                keep_private(target(file), file.private)

        try:
            read_checkpoint_together(context, f"save {turn}", self._store, manifest, fetch, on_disk)
        except (CorruptError, NotFoundError) as error:
            return str(error)
        context.interruptibly(complete)
        return ""

    def _place(self, path: str, link: str | None = None) -> None:
        self._context.check()
        target = self._tree.locate(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if link is not None or target.is_symlink():
            remove_tree(target)
        if link is None:
            shutil.move(str(inside(self._incoming, path)), str(target))
        else:
            target.symlink_to(link)
        self._placed.add(path)

    def _fetch_links(self) -> None:
        """Links come first, since the script may have saved through one."""
        context = self._context
        record = read_record(context.storage, OutputLinks, context.run.paths.links(context.node))
        self._restored.links = record.targets if record else {}
        for path, target in self._restored.links.items():
            with suppress(OSError):  # its files then come back in a folder of its name
                if os.path.isabs(target):
                    os.makedirs(target, exist_ok=True)
                if not os.path.lexists(self._tree.locate(path)):
                    self._tree.locate(path).parent.mkdir(parents=True, exist_ok=True)
                    self._tree.locate(path).symlink_to(target)

    def _remove_dangling_links(self) -> None:
        """A link such as `latest` may name a later save, which did not come back."""
        for path in self._restored.links.keys() - self._placed:
            place = self._tree.locate(path)
            if place.is_symlink() and not place.exists():
                place.unlink()
                del self._restored.links[path]

    def _fetch_outputs(self, plan: _Plan) -> None:
        """Bring back the plain outputs, so that a script appends to them instead of replacing them."""
        context = self._context
        url = context.run.paths.node_output(context.node)
        keys = {info.key for info in context.storage.list(url) if not info.key.startswith(NODE_FOLDER_PREFIX)}
        self._restored.outputs = keys

        def download(key: str) -> bool:
            try:
                context.storage.download_file(f"{url}/{key}", inside(self._incoming, key))
            except (CorruptError, NotFoundError) as error:
                context.notify(f"An earlier output was not restored: {error}")
                return False
            return True

        remove_tree(self._incoming)
        wanted = self._of_this_moment(sorted(keys), plan)
        fetched = list(itertools.compress(wanted, map_in_threads(download, wanted, PARALLEL_FILES)))
        fill_outputs(context, self._incoming, fetched)
        for key in fetched:
            self._place(key)

    def _of_this_moment(self, keys: Sequence[str], plan: _Plan) -> list[str]:
        """Leave out what a later save wrote, and what would be the mere skeleton of a save's folder."""
        patterns, chosen = self._context.run.job.checkpoints.patterns, self._restored.chosen
        own = [read_name(file.path).unit for file in chosen.files] if chosen else []
        reached = {name.family: _numbers(name) for name in sorted(own, key=_numbers)}
        whole_folders = {read_name(path).folder for path in self._placed}
        whole_folders.update(read_name(key).folder for key in keys if holds_weights(key, patterns))
        # A script may rewrite its own config. That copy must not undo what the user has mended since.
        mended = (
            read_name(f"{CODE_FOLDER}/{name}") for one in self._context.run.submissions for name in one.mended
        )
        unwanted = {*self._placed, *plan.doubtful, *(name.path for name in mended if name.is_source)}

        def belongs(name: FileName) -> bool:
            unit = name.unit
            is_save = unit.family in plan.save_folders or "checkpoint" in name.folder.rpartition("/")[2]
            is_later = _numbers(unit) > reached.get(unit.family, _numbers(unit))
            return not is_later and (name.folder in whole_folders or not (name.folder and is_save))

        return [
            key for key in keys if key not in unwanted and not is_scratch(key) and belongs(read_name(key))
        ]

    def _set_aside_later_files(self, plan: _Plan) -> None:
        """A folder outside the node's own may have outlived the last attempt, with a torn save in it."""
        context, chosen = self._context, self._restored.chosen
        since = chosen.created if chosen else context.run.created
        whole_folders = {read_name(path).folder for path in self._placed}
        lasting = [
            *self._tree.extras,
            *(path for path, to in self._restored.links.items() if os.path.isabs(to)),
        ]
        for root in lasting:
            if context.workspace.code.resolve() in (self._tree.locate(root).resolve() / "_").parents:
                continue
            for parent, _, names in os.walk(self._tree.locate(root)):
                for place in (Path(parent, name) for name in names):
                    path = f"{root}/{place.relative_to(self._tree.locate(root)).as_posix()}"
                    folder = read_name(path).folder
                    saved = path in plan.doubtful or holds_weights(path, context.run.job.checkpoints.patterns)
                    if (
                        not saved
                        or path in self._placed
                        or is_scratch(path)
                        or (folder and folder in whole_folders)
                    ):
                        continue
                    with suppress(OSError):
                        if place.lstat().st_mtime > since:
                            _set_aside(self._tree.locate(folder or path))

    def _order_times(self) -> None:
        """Scripts find their newest save, and the next to delete, by the times of files and folders."""
        latest = 0.0
        for manifest in sorted(self._restored.placed, key=lambda manifest: manifest.id):
            latest = max(latest + 0.01, manifest.created)
            for file in manifest.files_for(self._context.node):
                latest += 0.001
                for path in filter(None, (file.path, read_name(file.path).folder)):
                    # The older access time lets a later read show where there is no inotify.
                    os.utime(self._tree.locate(path), (latest - 1, latest), follow_symlinks=False)

    def _remove_leftovers(self) -> None:
        """Uploads that earlier attempts left unfinished or without a manifest cost money and serve nothing."""
        storage, url = self._context.background_storage, self._store.url
        with suppress(StorageError):  # keys that may not delete are no reason not to train
            storage.abort_uploads(url)
            storage.abort_uploads(self._context.run.paths.output)
            if self._unreadable or any(not manifest.depth for manifest in self._restored.known):
                return  # their files may still be worth something to their owner
            used = {
                file.key.partition("/")[0] for manifest in self._restored.known for file in manifest.files
            }
            for folder in storage.list_folder(url)[0]:
                if folder not in used and folder[:4].isdigit() and attempt_of(folder) < self._context.attempt:
                    storage.delete_folder(f"{url}/{folder}")


def share(context: AttemptContext, manifest: Manifest, turn: int) -> None:
    """Where nodes have no bucket in common, give each node's own store every file that any node has."""
    url, files = context.run.paths.checkpoints, manifest.objects
    found = [context.storage.stat(f"{url}/{file.key}") for file in files]
    own = [info is not None and info.size == file.size for info, file in zip(found, files)]
    holdings = context.gather(f"holdings {turn}", own)
    for index, file in enumerate(files):
        holders = [node for node in sorted(holdings) if holdings[node][index]]
        if holders and len(holders) < len(holdings):
            _pass_file(context, file, f"piece {turn} {index}", holders[0], wanted=not own[index])


def _pass_file(context: AttemptContext, file: StoredFile, tag: str, sender: int, wanted: bool) -> None:
    url = f"{context.run.paths.checkpoints}/{file.key}"
    received = context.workspace.control / "handover"
    count = context.byte_counter(file.path, file.size)
    with received.open("wb") as copy:
        for start in range(0, file.size, _PIECE_BYTES):
            piece = context.storage.read_range(url, start, _PIECE_BYTES) if context.node == sender else b""
            text = context.gather(f"{tag} {start}", base64.b64encode(piece).decode())[sender]
            if wanted:
                count(copy.write(base64.b64decode(text)))
    if wanted:
        context.interruptibly(functools.partial(context.storage.upload_file, received, url))
    received.unlink()


def _numbers(name: FileName) -> tuple[int, ...]:
    return name.counters or name.bare_numbers


def _set_aside(place: Path) -> None:
    """Rename what may be cut short, so that it is kept and nothing resumes from it."""
    names = (f"{place}{UNCONFIRMED_SUFFIX * times}" for times in itertools.count(1))
    place.rename(next(name for name in names if not os.path.lexists(name)))

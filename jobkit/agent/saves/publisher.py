"""On node 0: publishes each whole save's manifest once its bytes are stored, and removes what has expired.

`plan` works out what the bucket should hold and never waits. `publish` makes it so, from another thread.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import posixpath
import threading
from typing import Callable, Iterable

from jobkit.agent.context import AttemptContext
from jobkit.agent.saves.describing import describe, without_copies
from jobkit.agent.saves.judge import Judge, Save
from jobkit.agent.saves.parts import Form, Orders, Report
from jobkit.agent.saves.restore import Restored
from jobkit.agent.saves.retention import VERSIONS_OF_A_NAME, Rotation, expired
from jobkit.errors import StorageError
from jobkit.model.manifest import Manifest, Upload
from jobkit.model.resolved_job import Checkpoints
from jobkit.model.run import SavedMoment
from jobkit.runstore import choosing
from jobkit.runstore.checkpoints import PARALLEL_FILES, CheckpointStore
from jobkit.storage.pool import map_in_threads

_UNCONFIRMED_SECONDS = 2.0  # how long a save waits for evidence before it is stored without
_SPARE_PENDING = 2  # a waiting save may yet be lost, so a few older ones wait behind it
_FOLLOWED_SAVES = 64  # a slow rank may still add to any of these
_LONGEST_QUESTION_PAUSE = 5.0


class Publisher:
    """Keeps the run's checkpoints in the bucket in step with what the nodes report."""

    def __init__(self, context: AttemptContext, restored: Restored) -> None:
        job = context.run.job
        self._context = context
        self._policy = job.checkpoints
        self._ranks = job.resources.nodes * job.resources.devices
        self._store = CheckpointStore(context.background_storage, context.run)
        self._judge = Judge(job.resources.nodes, self._ranks, restored.visible)
        self._restored = restored
        self._rotation = Rotation(restored.known, restored.placed)
        self._lock = threading.Lock()
        self._wanted = {manifest.id: manifest for manifest in restored.known}
        self._published = dict(self._wanted)
        self._uploads: dict[str, Upload] = {}
        self._garbage: set[str] = set()
        self._lost: set[str] = set()
        self._ordinals: dict[str, int] = {}
        self._drafts: dict[str, tuple[object, Manifest]] = {}
        self._settled: dict[str, object] = {}  # by save, the state in which it was last dealt with
        self._awaited: dict[str, str] = {}  # the parts that get a receipt once this save is published
        self._orders = Orders()
        self._target = ""
        self._read: Manifest | None = None
        self._asked_at = self._heard_at = 0.0
        self._has_news = False
        self._conflicts: list[str] = []

    def hear(self, node: int, report: Report, now: float) -> None:
        """Take in a node's report."""
        self._judge.hear(node, report, now)
        self._heard_at = now
        self._uploads.update(report.stored)
        self._lost.update(report.lost)
        read = [save for save in self._restored.placed if save.id in report.read or save is self._read]
        if read:
            save = self._read = next((one for one in read if one == self._restored.chosen), read[0])
            self._context.status.resumed_at = SavedMoment(save.attempt, save.created, save.step)
            self._context.status.resumed_from = save.name
        if report.deleted:
            saves = [
                *self._wanted.values(),
                *map(self._draft, filter(_has_files, self._judge.saves.values())),
            ]
            self._orders.keep_as_outputs += self._rotation.note_deleted(report.deleted, saves)
        self._has_news |= bool(report.parts or report.stored or report.lost or report.deleted)

    def plan(self, now: float, *, ended: bool = False, completed: bool = False) -> Orders:
        """Judge the saves, update what the bucket should hold, and return what the nodes must be told."""
        if ended or now - self._heard_at < 2 * _UNCONFIRMED_SECONDS:
            self._judge.decide(now, ended=ended, completed=completed)
        saves = sorted(self._judge.saves.values(), key=lambda save: save.id)
        with self._lock:
            for save in saves:
                self._ordinals.setdefault(save.id, len(self._ordinals) + 1)
                if self._settled.get(save.id) != (save.revision, save.whole):
                    self._settle(save, ended or now - save.changed_at > _UNCONFIRMED_SECONDS)
            if self._has_news:
                self._has_news = False
                self._expire()
                self._steer_uploads()
                self._collect_garbage()
            self._ask_if_unsure(saves, now)
            orders, self._orders = self._orders, Orders()
        return orders

    def conclude(self, completed: bool) -> list[str]:
        """Once `plan` has been told of the end: mark the final export, and return what makes the run fail."""
        with self._lock:
            ranked = choosing.resumable(choosing.visible(self._newest_first(), self._context.run.submissions))
            usable = [m for m in ranked if choosing.side_of(m) != "best" and m.exact == ranked[0].exact]
            last = max(usable, key=lambda manifest: manifest.id, default=None)
            if completed and last and last.id > ranked[0].id and last.depth:
                self._wanted[last.id] = dataclasses.replace(last, final=True)
        own = [manifest for manifest in self._newest_first() if manifest.attempt == self._context.attempt]
        if own and not own[0].whole:
            self._context.notify(
                f"'{own[0].name}' is kept as unconfirmed: nothing showed that this save was finished. "
                "A run resumes from it only if you name it with --from."
            )
        if completed or own:
            self._warn_if_unused(at_end=True)
        return self._conflicts[:1] + (self._unfinished_commits() if completed else [])

    @property
    def is_behind(self) -> bool:
        """Whether `publish` has anything to do."""
        with self._lock:
            return bool(self._garbage) or self._wanted != self._published

    def publish(self) -> None:
        """Write new manifests, newest first. Only then remove old ones, and last the files that none names."""
        with self._lock:
            wanted, garbage = dict(self._wanted), set(self._garbage)
        for manifest in sorted(wanted.values(), key=lambda manifest: manifest.id, reverse=True):
            old = self._published.get(manifest.id)
            if old is not manifest:
                self._context.require_current()
                self._store.publish(manifest)
                self._published[manifest.id] = manifest
                if manifest.leads and manifest.id > self._context.status.leading_save:
                    self._context.status.leading_save = manifest.id
                if old and old.whole != manifest.whole:
                    self._remove(functools.partial(self._store.retract, old))
            with self._lock:
                if manifest.whole and manifest.id in self._awaited:
                    self._orders.receipts[self._awaited.pop(manifest.id)] = ""
        for old in [manifest for manifest in self._published.values() if manifest.id not in wanted]:
            self._context.require_current()
            if not self._remove(functools.partial(self._store.retract, old)):
                garbage -= {file.key for file in old.files}
                with self._lock:
                    self._garbage -= {file.key for file in old.files}
            del self._published[old.id]
        if garbage:
            self._context.require_current()
            urls = [f"{self._store.url}/{key}" for key in sorted(garbage)]
            self._remove(
                lambda: map_in_threads(self._context.background_storage.delete, urls, PARALLEL_FILES)
            )
        with self._lock:
            self._garbage -= garbage

    def unpublished(self) -> list[Manifest]:
        """The manifests that are not in the bucket as they should be, some perhaps short of digests."""
        with self._lock:
            waiting = [
                save for save in self._judge.saves.values() if self._missing(save) and _has_files(save)
            ]
            drafts = {save.id: self._complete(save) for save in waiting if not self._is_hopeless(save)}
            behind = {m.id: m for m in self._wanted.values() if self._published.get(m.id) is not m}
        return list({**behind, **drafts}.values())

    def _settle(self, save: Save, has_waited: bool) -> None:
        """Decide a save's fate, unless it must wait for evidence or for its bytes."""
        commit, earlier = save.commit, self._wanted.get(save.id)
        for part in save.parts.values() if commit and commit.shards > 1 else ():
            if all(member.key in self._uploads for member in part.members) and part.id not in self._settled:
                self._settled[part.id] = self._orders.receipts[part.id] = ""
        if any(part.withdrawn for part in save.parts.values()) and not save.members:
            self._give_up(save, "")
        elif commit and self._is_hopeless(save):
            problem = (
                f"Checkpoint '{commit.name}' was rewritten during its upload, so that version does not count."
            )
            self._context.notify(f"{problem} Save each checkpoint under a new name.")
            self._give_up(save, problem)
        elif self._missing(save) or not _has_files(save):
            return
        elif save.whole and not self._is_hopeless(save):
            self._accept(save)
        elif not has_waited:
            return
        elif not (earlier and earlier.whole):
            manifest = self._complete(save)
            files = [file for file in manifest.files if file.sha256 or file.link]
            if files:
                self._wanted[save.id] = dataclasses.replace(manifest, files=files, whole=False)
        self._settled[save.id] = save.revision, save.whole
        self._has_news = True

    def _accept(self, save: Save) -> None:
        manifest = self._complete(save)
        paths = [file.path for file in manifest.files]
        if manifest.exact and len(set(paths)) < len(paths):
            self._conflicts.append(
                f"Checkpoint '{manifest.name}' does not count: two ranks committed different files as "
                f"'{max(paths, key=paths.count)}'. Put the rank in the file's name."
            )
            self._give_up(save, self._conflicts[-1])
        elif not manifest.exact and self._is_repeat(manifest):
            self._wanted.pop(save.id, None)
        else:
            self._wanted[save.id] = manifest
            visible = choosing.visible(self._newest_first(), self._context.run.submissions)
            if choosing.resumable(visible)[0] is manifest:
                # A later best.pt may have been stored first, and readers stop at the newest that leads.
                for later in [m for m in self._wanted.values() if m.leads and m.id > save.id]:
                    self._wanted[later.id] = dataclasses.replace(later, leads=False)
                self._wanted[save.id] = dataclasses.replace(manifest, leads=True)
            if save.commit and save.commit.shards == 1:
                self._awaited[save.id] = save.id
            self._warn_if_unused(at_end=False)

    def _complete(self, save: Save) -> Manifest:
        """The save's manifest, with its digests and its note of the older saves."""
        draft = describe(save, self._uploads)
        older = [manifest for manifest in self._newest_first() if manifest.id < save.id and manifest.whole]
        waiting = (other for other in self._judge.saves.values() if other.id < save.id and other.whole)
        older += [
            self._draft(other) for other in waiting if other.id not in self._wanted and _has_files(other)
        ]
        on_disk = [manifest for manifest in older if self._rotation.is_on_disk(manifest.id)]
        mentions = tuple({name for member in save.members for name in member.content.mentions})
        own = {file.path for file in draft.files}
        runs = itertools.groupby(sorted(manifest.id for manifest in older), self._rotation.is_on_disk)
        return dataclasses.replace(
            draft,
            files=without_copies(draft.files) if all(f.sha256 for f in draft.objects) else draft.files,
            metrics={self._context.masked(name): value for name, value in draft.metrics.items()},
            depth=self._depth(save),
            on_disk=[[ids[0], ids[-1]] for ids in (list(run) for is_there, run in runs if is_there)],
            named=[m.id for m in on_disk if m.entry not in own and _is_mentioned(m, draft, mentions)],
            spared=[manifest.id for manifest in on_disk if self._rotation.is_spared(manifest)],
        )

    def _draft(self, save: Save) -> Manifest:
        state = save.revision, save.whole
        if self._drafts.get(save.id, (None,))[0] != state:
            self._drafts[save.id] = state, dataclasses.replace(describe(save, {}), depth=self._depth(save))
        return self._drafts[save.id][1]

    def _depth(self, save: Save) -> int:
        return (self._read.depth if self._read else 0) + self._ordinals.setdefault(
            save.id, len(self._ordinals) + 1
        )

    def _is_repeat(self, manifest: Manifest) -> bool:
        """Touching or copying back an old file makes it look new, and must not make it the latest."""
        held: dict[tuple[int, str], str] = {}
        for other in self._newest_first():
            for file in other.files if other.whole and other.id < manifest.id else ():
                held.setdefault((file.node, file.path), file.sha256)
        return all(held.get((file.node, file.path)) == file.sha256 for file in manifest.files)

    def _expire(self) -> None:
        for manifest in self._expired(self._newest_first(), self._policy):
            del self._wanted[manifest.id]
            self._garbage.update(file.key for file in manifest.objects)
            self._rotation.note_expired(manifest)
            if manifest.id in self._judge.saves:
                self._give_up(self._judge.saves[manifest.id], self._overtaken(manifest))
        settled = [save for save in self._judge.saves.values() if save.id in self._settled]
        for save in sorted(settled, key=lambda save: save.id)[:-_FOLLOWED_SAVES]:
            self._forget(save)

    def _expired(self, manifests: Iterable[Manifest], policy: Checkpoints) -> list[Manifest]:
        """A save whose score is not final stays, and does not displace the best."""
        saves = self._judge.saves.values()
        awaiting = {save.id for save in saves if any(part.awaits_score for part in save.parts.values())}
        manifests = [dataclasses.replace(m, metrics={}) if m.id in awaiting else m for m in manifests]
        spared = [manifest.id for manifest in manifests if self._rotation.is_spared(manifest)]
        return expired(manifests, policy, self._ranks, [*spared, *awaiting])

    def _steer_uploads(self) -> None:
        """Keep all nodes on one save, and bound what a slow or absent bucket makes their disks hold."""
        saves = sorted(self._judge.saves.values(), key=lambda save: save.id)
        waiting = [save for save in saves if _has_files(save) and self._missing(save)]
        usable = [save for save in waiting if save.whole and not self._is_hopeless(save)]
        newest = max((manifest.id for manifest in self._wanted.values() if manifest.leads), default="")
        if usable and usable[-1].id > newest and self._target not in (save.id for save in usable):
            self._target = usable[-1].id
            self._orders.first = self._missing(usable[-1])
        if len(waiting) <= _SPARE_PENDING:
            return
        keep = self._policy.keep and self._policy.keep + _SPARE_PENDING
        drafts = {**self._wanted, **{save.id: self._draft(save) for save in waiting}}
        policy = dataclasses.replace(self._policy, keep=keep)
        needless = {manifest.id for manifest in self._expired(drafts.values(), policy)}
        if not keep:
            behind = usable[: -VERSIONS_OF_A_NAME - _SPARE_PENDING]
            best = choosing.by_merit(drafts.values(), policy)[:1]
            needless.update(
                s.id for s in behind if not self._rotation.is_on_disk(s.id) and drafts[s.id] not in best
            )
        for save in waiting:
            if save.id in needless and save.id != self._target and save.id not in self._wanted:
                self._rotation.note_expired(drafts[save.id])
                self._give_up(save, self._overtaken(drafts[save.id]))

    def _collect_garbage(self) -> None:
        """Find the stored keys that no manifest names and no save may still need."""
        used = {file.key for manifest in self._wanted.values() for file in manifest.files}
        used.update(member.key for save in self._judge.saves.values() for member in save.members)
        for key in self._uploads.keys() - used:
            del self._uploads[key]
            self._garbage.add(key)

    def _ask_if_unsure(self, saves: list[Save], now: float) -> None:
        undecided = [save for save in saves if not save.whole and not save.commit]
        if not undecided or not self._judge.all_answered:
            return
        # Another node's steps may be the evidence that the newest save still lacks.
        pause = min(_LONGEST_QUESTION_PAUSE, 0.1 + (now - saves[-1].changed_at) / 10)
        may_wait = self._context.peers.nodes > 1 and not saves[-1].whole and now - self._asked_at > pause
        if may_wait or any(save.look > self._judge.look for save in undecided):
            self._orders.look, self._asked_at = self._judge.ask(), now

    def _give_up(self, save: Save, problem: str) -> None:
        self._orders.drop += self._missing(save)
        self._awaited.pop(save.id, None)
        if save.commit:
            self._orders.receipts.update(dict.fromkeys(save.parts, problem))
        self._wanted.pop(save.id, None)
        self._forget(save)

    def _forget(self, save: Save) -> None:
        self._judge.forget(save)
        for name in (save.id, *save.parts):
            self._settled.pop(name, None)
        self._drafts.pop(save.id, None)

    def _missing(self, save: Save) -> list[str]:
        """The keys that are on their way to the bucket."""
        held = (m for m in save.members if m.link is None and m.content.form not in (Form.OPEN, Form.LOST))
        return [
            member.key for member in held if member.key not in self._uploads and member.key not in self._lost
        ]

    def _is_hopeless(self, save: Save) -> bool:
        return any(member.content.form is Form.LOST or member.key in self._lost for member in save.members)

    def _newest_first(self) -> list[Manifest]:
        """The wanted manifests. A damaged one counts for no more than an unconfirmed one."""
        damaged = self._restored.damaged
        manifests = (
            dataclasses.replace(m, whole=False) if m.id in damaged else m for m in self._wanted.values()
        )
        return sorted(manifests, key=lambda manifest: manifest.id, reverse=True)

    def _overtaken(self, manifest: Manifest) -> str:
        return f"Checkpoint '{manifest.name}' was overtaken by newer ones."

    def _unfinished_commits(self) -> list[str]:
        """Sets of shards that lack some, although no later set is whole."""
        saves = [save for save in self._judge.saves.values() if save.commit and save.commit.shards > 1]
        newest_whole = max((save.id for save in saves if save.whole), default="")
        return [
            f"Checkpoint '{save.commit.name}' has only {len(save.parts)} of its {save.commit.shards} shards."
            for save in saves
            if save.commit and not save.whole and save.id > newest_whole
        ]

    def _warn_if_unused(self, at_end: bool) -> None:
        """Say early if the script ignores its checkpoint, or never logs the metric that picks the best."""
        chosen, metric = self._restored.chosen, self._policy.best
        if chosen and not self._read:
            self._context.notify(
                f"The script did not read the restored checkpoint '{chosen.name}', so it started from the "
                "beginning. To resume, give it ${{resume}} in 'run'."
            )
        saves = [manifest for manifest in self._wanted.values() if manifest.whole and manifest.depth]
        may_come = any(
            part.awaits_score for save in self._judge.saves.values() for part in save.parts.values()
        )
        if (
            metric
            and len(saves) > (not at_end)
            and not may_come
            and not any(metric in save.metrics for save in saves)
        ):
            self._context.notify(
                f"No checkpoint has the metric '{metric}' (checkpoints.best), so none is the best and 'keep' "
                f"removes none.{choosing.other_metrics(saves, metric)} Name one that is logged at the step of a save, "
                "and match its line in metrics.patterns."
            )

    def _remove(self, remove: Callable[[], object]) -> bool:
        try:
            remove()
        except StorageError as error:  # keys that may write but not delete must not stop new commits
            self._context.notify(f"An old checkpoint could not be removed: {error}")
            return False
        return True


def _has_files(save: Save) -> bool:
    return bool(save.members)


def _is_mentioned(older: Manifest, newer: Manifest, mentions: tuple[str, ...]) -> bool:
    name = posixpath.basename(older.entry)
    return older.entry != newer.entry and any(mention.endswith(name) for mention in mentions)

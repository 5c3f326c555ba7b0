"""On node 0: joins the nodes' parts into saves, and decides from the evidence which of them are whole.

Quiet is no evidence, because a crash is quiet too. With all its files closed, a save is whole if the script
committed it, if its framework's own sign is there, or if it has the usual files and every rank is past it.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Iterable, NamedTuple, Sequence

from jobkit.agent.saves.layouts import Sign, read_sign
from jobkit.agent.saves.parts import Commit, Form, Member, Part, Report
from jobkit.model.file_names import read_name
from jobkit.model.manifest import Manifest, Role

_SHAPES_REMEMBERED = 24
_ONE_WRITE_BYTES = 4096  # a file this small is written at once, or not at all
_STRAGGLER_SECONDS = 1.0


@dataclass
class Save:
    """All that the ranks have written for one checkpoint so far."""

    id: str
    parts: dict[str, Part] = field(default_factory=dict)
    whole: bool = False
    revision: int = 0  # rises whenever its files or metrics change
    changed_at: float = 0.0
    look: int = 0  # the first of node 0's questions that was asked after its last change
    steps_then: dict[int, int] = field(default_factory=dict)  # each node's steps at its first answer

    @property
    def members(self) -> list[Member]:
        """The files of every part, the lowest rank's first."""
        return [member for part in self.ordered_parts for member in part.members]

    @property
    def ordered_parts(self) -> list[Part]:
        """Its parts by rank."""
        return sorted(self.parts.values(), key=lambda part: (part.rank, part.id))

    @property
    def commit(self) -> Commit | None:
        """What the script said of it, if it called `job.commit`."""
        return self.ordered_parts[0].commit if self.parts else None


class _Size(NamedTuple):
    size: int
    records: int


_UNSEEN = _Size(-1, 0)  # of a version that was overwritten before we could look


class _Shape(NamedTuple):
    """What a whole save looked like."""

    save: str
    sizes: dict[str, list[_Size]]  # by family, smallest first
    weights: frozenset[str]
    nodes: int
    ranks: int
    signed: bool = True

    @property
    def counts(self) -> Counter[str]:
        return Counter({family: len(sizes) for family, sizes in self.sizes.items()})


class Judge:
    """Feed it every node's reports, and call `decide`. It does no I/O."""

    def __init__(self, nodes: int, ranks: int, earlier: Sequence[Manifest] = ()) -> None:
        self.saves: dict[str, Save] = {}
        self.look = 0
        self._ranks = ranks
        self._answered = dict.fromkeys(range(nodes), 0)
        self._steps: dict[int, int] = {}
        self._save_of_part: dict[str, Save] = {}
        self._save_of_tag: dict[str, Save] = {}
        self._shapes: deque[_Shape] = deque(maxlen=_SHAPES_REMEMBERED)
        self._odd: deque[_Shape] = deque(maxlen=_SHAPES_REMEMBERED)  # passed, but unlike those before them
        self._logs: set[str] = set()
        self._forgotten: set[str] = set()
        usable = (manifest for manifest in reversed(earlier) if manifest.whole and manifest.depth)
        self._shapes.extend(map(_shape_of_manifest, usable))

    def hear(self, node: int, report: Report, now: float) -> None:
        """Take in a node's report."""
        for part in report.parts:
            if part.id not in self._forgotten:
                self._place(part, now)
        self._answered[node] = report.look
        if report.steps is not None:
            self._steps[node] = report.steps
        for save in self.saves.values():
            if report.look >= save.look and not save.whole:
                save.steps_then.setdefault(node, report.steps or 0)

    def ask(self) -> int:
        """Number a new question to all nodes. A save is judged only on answers that are newer than its files."""
        self.look += 1
        return self.look

    @property
    def all_answered(self) -> bool:
        """Whether every node has answered the last question."""
        return min(self._answered.values()) >= self.look

    def decide(self, now: float, *, ended: bool = False, completed: bool = False) -> None:
        """Mark the saves that are now whole. If the attempt has `ended`, no more news will come."""
        for save in sorted(self.saves.values(), key=lambda save: save.id):
            is_fresh = ended or bool(save.commit) or min(self._answered.values()) >= save.look
            if not save.whole and is_fresh and self._is_whole(save, now, completed):
                save.whole = True
                if not save.commit:
                    _remember(self._shapes, _shape_of(save, self._ranks))

    def forget(self, save: Save) -> None:
        """Stop following a save, whatever more is heard of its parts."""
        self._forgotten.update(save.parts)
        self._unlist(save)

    def _unlist(self, save: Save) -> None:
        self.saves.pop(save.id, None)
        for part in save.parts.values():
            self._save_of_part.pop(part.id, None)
            for tag in part.tags:
                if self._save_of_tag.get(tag) is save:
                    del self._save_of_tag[tag]

    def _place(self, part: Part, now: float) -> None:
        self._logs.update(part.logs)
        save = self._save_of_part.get(part.id)
        if save and not set(save.parts[part.id].tags) <= set(part.tags):  # its number was no rank after all
            _remove(self._shapes, save.id)
            self._note_change(save, now)
            if part.id != save.id:
                del save.parts[part.id]
                save = None
        twins = (self._save_of_tag.get(tag) for tag in part.tags)
        other = next((twin for twin in twins if twin and twin is not save and _has_room(twin, part)), None)
        if save and other and not save.whole:  # its later files show that it belongs to another rank's save
            self._unlist(save)
            for moved in save.parts.values():
                other.parts[moved.id], self._save_of_part[moved.id] = moved, other
            del other.parts[part.id]
        save = other if other and not (save and save.whole) else save or Save(part.id)
        old = save.parts.get(part.id)
        self.saves[save.id], save.parts[part.id], self._save_of_part[part.id] = save, part, save
        self._save_of_tag.update(dict.fromkeys(part.tags, save))
        if old is None or (old.members, old.withdrawn) != (part.members, part.withdrawn):
            self._note_change(save, now)
            if part.withdrawn:
                _remove(self._shapes, save.id)
        elif (old.metrics, old.awaits_score) != (part.metrics, part.awaits_score):
            save.revision += 1

    def _note_change(self, save: Save, now: float) -> None:
        save.whole, save.changed_at, save.look, save.steps_then = False, now, self.look + 1, {}
        save.revision += 1

    def _is_whole(self, save: Save, now: float, completed: bool) -> bool:
        members, parts = save.members, [part for part in save.parts.values() if part.members]
        if save.commit:
            return len(parts) == save.commit.shards
        if not any(member.role is Role.WEIGHTS for member in members) or any(part.reopened for part in parts):
            return False
        if any(member.content.form in (Form.OPEN, Form.TORN) for member in members):
            return False
        if completed:
            return True
        shape = _shape_of(save, self._ranks)
        usual = [known for known in self._shapes if known.weights & shape.weights and known.save != save.id]
        present = Counter(read_name(member.path).family for member in members)
        like = [known for known in usual if not self._lacking(known, present)]
        sign = read_sign(members, self._ranks)
        lived = all(map(_closes_count, parts))
        if sign is Sign.SELF_CONTAINED or (sign is Sign.FINISHED and (like or not usual)):
            return lived or sign is Sign.FINISHED or bool(like and _fits(like[-1], members))
        awaits_sign = sign is Sign.MISSING and not any(not known.signed for known in like)
        if like and not awaits_sign and not any(_is_smaller(known, shape) for known in like[-1:]):
            # Where some saves have more files than others, this one may be about to get them.
            is_full = len(like) == len(usual) and any(_fits(known, members) for known in like)
            return (is_full and lived) or all(self._is_past(save, part, 1, lenient=True) for part in parts)
        if not usual and not awaits_sign:
            return self._is_past_first(save, shape, now)
        return all(part.followed for part in parts) and self._is_new_habit(shape, usual)

    def _is_past_first(self, save: Save, shape: _Shape, now: float) -> bool:
        """With no save to compare it to, a rank that has written nothing may yet be about to."""
        parts = [part for part in save.parts.values() if part.members]
        lacks_ranks = 0 < shape.ranks < self._ranks
        is_recent = now - save.changed_at < _STRAGGLER_SECONDS
        was_stopped = any(part.saved_on_stop for part in parts)
        if lacks_ranks and (is_recent or was_stopped) and not all(part.ended for part in parts):
            return False
        steps = 2 if lacks_ranks else 1
        past = [part for part in parts if self._is_past(save, part, steps, lenient=False)]
        others = [part for part in parts if part not in past]
        if not all(part.survived and any(_is_twin(part, twin) for twin in past) for part in others):
            return False
        if not lacks_ranks or all(part.followed or part.ended for part in past):
            return True
        idle_nodes = self._steps.keys() - {part.node for part in parts}
        return all(self._steps_on(node, save) >= steps for node in idle_nodes)

    def _is_past(self, save: Save, part: Part, steps: int, lenient: bool) -> bool:
        if part.followed or part.ended or part.saved_on_stop:
            return True
        if not part.survived:
            return False
        if part.steps is not None:
            return part.stepped if lenient else part.steps >= steps
        return bool(self._steps) and all(self._steps_on(node, save) >= steps for node in self._steps)

    def _is_new_habit(self, shape: _Shape, usual: Sequence[_Shape]) -> bool:
        """A script that twice went on after such a save means it. A rank that falls silent does not."""
        wide_enough = not usual or any(shape.nodes >= k.nodes and shape.ranks >= k.ranks for k in usual)
        repeated = any(odd.counts == shape.counts and odd.save < shape.save for odd in self._odd)
        _remember(self._odd, shape)
        return wide_enough and repeated

    def _steps_on(self, node: int, save: Save) -> int:
        return self._steps[node] - save.steps_then.get(node, self._steps[node])

    def _lacking(self, known: _Shape, present: Counter[str]) -> bool:
        return any(family not in self._logs for family in known.counts - present)


def _remember(shapes: deque[_Shape], shape: _Shape) -> None:
    _remove(shapes, shape.save)
    shapes.append(shape)


def _remove(shapes: deque[_Shape], save: str) -> None:
    for shape in [shape for shape in shapes if shape.save == save]:
        shapes.remove(shape)


def _has_room(save: Save, part: Part) -> bool:
    """One writer's parts follow each other, so they are never the same save."""
    return all(other.rank != part.rank or not other.members for other in save.parts.values())


def _shape_of(save: Save, ranks: int) -> _Shape:
    members = [member for member in save.members if member.role is not Role.EXTRA]
    return _Shape(
        save.id,
        _by_family((member.path, _size_of(member)) for member in members),
        frozenset(read_name(member.path).twin for member in members if member.role is Role.WEIGHTS),
        len({part.node for part in save.parts.values() if part.members}),
        len({member.rank for member in members} - {None}),
        read_sign(save.members, ranks) is not Sign.MISSING,
    )


def _shape_of_manifest(manifest: Manifest) -> _Shape:
    files = [file for file in manifest.files if file.role is not Role.EXTRA]
    return _Shape(
        manifest.id,
        _by_family((file.path, _Size(file.size, 0)) for file in files),
        frozenset(read_name(file.path).twin for file in files if file.role is Role.WEIGHTS),
        len({file.node for file in files}),
        max(len(manifest.rank_entries), len({read_name(file.path).rank for file in files} - {None})),
    )


def _size_of(member: Member) -> _Size:
    content = member.content
    return _UNSEEN if content.form is Form.LOST else _Size(content.size, content.records)


def _by_family(files: Iterable[tuple[str, _Size]]) -> dict[str, list[_Size]]:
    sizes: dict[str, list[_Size]] = {}
    for path, size in sorted(files, key=lambda file: file[1]):
        sizes.setdefault(read_name(path).family, []).append(size)
    return sizes


def _closes_count(part: Part) -> bool:
    """A kill closes a file too, so a close counts only if the writer lived on or the format vouches for it."""
    last = part.members[-1].content
    return part.survived or part.followed or last.form is Form.WHOLE or bool(last.records)


def _fits(known: _Shape, members: Sequence[Member]) -> bool:
    """Whether every usual file is whole by its format or has its usual size."""
    families: dict[str, list[Member]] = {}
    for member in sorted(members, key=lambda member: member.content.size):
        families.setdefault(read_name(member.path).family, []).append(member)
    new = [member for family in families.keys() - known.sizes.keys() for member in families[family]]
    if any(member.role is not Role.EXTRA and member.content.form is Form.UNKNOWN for member in new):
        return False  # nothing says how long it should be
    return all(
        _has_size(member, usual)
        for family, sizes in known.sizes.items()
        for member, usual in zip(families.get(family, ()), sizes)
    )


def _has_size(member: Member, usual: _Size) -> bool:
    content = member.content
    if content.form is Form.WHOLE:
        return True
    if usual == _UNSEEN:
        return False
    if content.form is Form.PLAUSIBLE:  # padding and pickled numbers vary a little
        slack = max(256, usual.size // 100)
        return usual.records in (0, content.records) and abs(content.size - usual.size) <= slack
    return content.size == usual.size or usual.size < content.size <= _ONE_WRITE_BYTES


def _is_smaller(known: _Shape, shape: _Shape) -> bool:
    """A script may catch the error that cut a file short, and train on."""
    pairs = (
        pair for family, sizes in known.sizes.items() for pair in zip(shape.sizes.get(family, ()), sizes)
    )
    return any(_has_shrunk(now, usual) for now, usual in pairs if _UNSEEN not in (now, usual))


def _has_shrunk(now: _Size, usual: _Size) -> bool:
    if now.records:
        return now.records < usual.records
    return now.size == 0 < usual.size or max(now.size, _ONE_WRITE_BYTES) < 0.9 * usual.size


def _is_twin(part: Part, other: Part) -> bool:
    """Whether a rank's files match those of a rank that is known to be past the save."""
    theirs = {read_name(member.path).twin: member for member in other.members if member.rank is not None}
    own = {read_name(member.path).twin: member for member in part.members}
    return bool(theirs) and all(
        twin in own and _has_size(own[twin], _size_of(member)) for twin, member in theirs.items()
    )

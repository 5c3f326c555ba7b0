"""Sorts the files that a node's ranks write into parts of saves, and gathers the evidence for each.

The kernel does not say who wrote a file, so each file goes to a lane: that of the rank in its name, or else
that of the node's first rank. Saves with "best" or "final" in their names have lanes of their own. Within a
lane, a part ends where one of its files comes again, or where the script has moved on to later steps.
"""

from __future__ import annotations

import posixpath
from collections import Counter, deque
from typing import Callable, Iterable, NamedTuple, Sequence

from jobkit.agent.file_events import Change, Event
from jobkit.agent.output_tree import storable
from jobkit.agent.saves import layouts
from jobkit.agent.saves.drafts import AT_ONCE_SECONDS, MOST_SMALL_FILES, TOGETHER_SECONDS, Draft, Lane
from jobkit.agent.saves.lanes import Lanes
from jobkit.agent.saves.parts import Content, Form, Member, Part
from jobkit.agent.saves.progress import Line, Scores, Steps
from jobkit.agent.saves.uploads import HeldFiles
from jobkit.model.file_names import FileName, holds_weights, is_plain, is_scratch, read_name
from jobkit.model.manifest import Manifest, Role

SURVIVAL_SECONDS = 0.2
_RECENT_PARTS = 64
_MOST_IN_A_BURST = 32


class _Loose(NamedTuple):
    """A closed file that is not weights. A save that begins soon may claim it."""

    change: Change
    time: float
    steps: int


class Collector:
    """Call `note` with every change and `read` with every line, in their order. Not thread-safe."""

    def __init__(
        self,
        lanes: Lanes,
        steps: Steps,
        patterns: Sequence[str],
        held: HeldFiles,
        new_part: Callable[[int], Part],
        release: Callable[[str], None],
        on_save: Callable[[object, Part, str], None],
    ) -> None:
        """`release` is told of a file that seemed to belong to a save, and is a plain output after all.

        `on_save` gets the lane, the part and the first file of each save that takes the node's scores.
        """
        self.claimed: dict[str, str] = {}  # the key of each file on disk that belongs to a save
        self.changed: dict[str, Part] = {}
        self.deleted: list[str] = []
        self.scores = Scores(steps, self._touch)
        self.stopping = False  # the ranks have been told to stop
        self.watching = True  # if not, only commits make saves
        self._lanes = lanes
        self._steps = steps
        self._patterns = patterns
        self._held = held
        self._new_part = new_part
        self._release = release
        self._on_save = on_save
        self._current: dict[Lane, Draft] = {}
        self._recent: deque[Draft] = deque(maxlen=_RECENT_PARTS)
        self._open: dict[str, Draft] = {}
        self._loose: dict[str, dict[str, _Loose]] = {}  # by their save folder, or ""
        self._member_families: set[str] = set()
        self._plain: set[str] = set()
        self._released: set[str] = set()
        self._data_folders: set[str] = set()
        self._bursts: dict[str, tuple[int, float, int]] = {}
        self._keys = 0

    def continue_from(self, restored: Sequence[Manifest], node: int) -> None:
        """Learn which files the restored saves hold, and so which small files this script's saves have."""
        for file in (file for save in reversed(restored) for file in save.files_for(node)):
            self.claimed[file.path] = file.key
            self._member_families.add(read_name(file.path).family)

    def read(self, line: Line, now: float) -> None:
        """Take in a line's step and scores."""
        steps_before = self._steps.counts[line.rank]
        left = self._steps.note(line)
        for draft in self._current.values() if left else ():
            draft.note_step(line, left, now)
        self.scores.measured(line, steps_before, now)

    def note(self, change: Change, now: float) -> None:
        """Take in what happened to a file."""
        name = read_name(change.path)
        if change.event in (Event.DELETED, Event.RENAMED_AWAY):
            self._note_gone(name, change.event, now)
        elif not self.watching:
            return
        elif self._is_weights(name) and change.link is None:
            if change.path not in self._open:
                self._begin_weights(name, now)
            if change.event is not Event.WRITING and change.path in self._open:
                self._close_weights(name, change, now)
        elif change.event is Event.WRITING:
            self.claimed.pop(change.path, None)
        elif self._may_belong(name) and not (change.link or "").startswith("/"):
            self._close_loose(name, change, now)

    def owns(self, path: str) -> bool:
        """Whether a file is stored with a save, or is about to be, and needs no second copy."""
        name = read_name(path)
        is_member = path in self.claimed and (self._is_weights(name) or not name.stands_alone)
        return self.watching and (is_member or path in self._open)

    def withholds(self, path: str) -> bool:
        """Whether a file may be the beginning of a save, and so must wait before it is a plain output."""
        name = read_name(path)
        if not self.watching or not self._may_belong(name) or name.stands_alone or self._is_weights(name):
            return False
        loose = self._loose.get(name.folder, {}).get(path)
        at_this_step = bool(loose and loose.steps == self._steps.total and self._steps.has_begun)
        is_usual = name.family in self._member_families and path not in self._released
        return is_usual or (name.is_state and at_this_step)

    def weigh(self, now: float, ranks_live: Callable[[float], bool]) -> None:
        """Bring each unfinished part's evidence up to date."""
        for draft in self._current.values():
            part = draft.part
            written = draft.written_at
            survived = part.survived or (now - written >= SURVIVAL_SECONDS and ranks_live(written))
            evidence = survived, draft.sure_steps_since() > 0, draft.steps_of_every_rank()
            if evidence != (part.survived, part.stepped, part.steps):
                part.survived, part.stepped, part.steps = evidence
                self._touch(part)

    def end(self, well: bool, in_order: bool) -> None:
        """The ranks are gone: `well` by themselves, or `in_order` after they were told to stop."""
        if well:
            self._lanes.end_well()
            self._part_mistaken()
        for draft in self._current.values():
            draft.part.ended = well
            draft.part.saved_on_stop = in_order and draft.after_stop
            draft.part.survived |= well or in_order
            self._touch(draft.part)

    def stop_watching(self, committed: set[str]) -> None:
        """The script has begun to commit. Give up what is still being collected, and saves of these files."""
        for draft in self._recent if self.watching else ():
            if not draft.part.followed or any(member.path in committed for member in draft.part.members):
                self._withdraw(draft)
        self.watching = False

    def release(self, keys: Iterable[str]) -> None:
        """These versions are not in the bucket after all, so any that is still on disk is a plain output."""
        wanted = set(keys)
        for path in [path for path, key in self.claimed.items() if key in wanted] if wanted else ():
            del self.claimed[path]
            self._released.add(path)
            self._release(path)

    def _is_weights(self, name: FileName) -> bool:
        if is_scratch(name.path) or name.path in self._plain:
            return False
        if holds_weights(name.path, self._patterns):
            return name.is_model or posixpath.dirname(name.path) not in self._data_folders
        # One rank's state may be all that its node writes.
        return name.is_state and read_name(name.base).rank is not None and self._may_belong(name)

    def _may_belong(self, name: FileName) -> bool:
        if is_scratch(name.path) or is_plain(name.path) or name.path in self._plain:
            return False
        return posixpath.dirname(name.path) not in self._data_folders

    def _begin_weights(self, name: FileName, now: float) -> None:
        if self._is_data_burst(name, now):
            return
        self.claimed.pop(name.path, None)
        draft = next((draft for draft in self._current.values() if draft.find(name.path)), None)
        old = draft.find(name.path) if draft else None
        if draft and old and self._held.only_grew(old):
            draft.part.reopened = True  # whether this is the same save shows when the file is closed
            self._open[name.path] = draft
            self._touch(draft.part)
        else:
            self._place_weights(name, now)

    def _place_weights(self, name: FileName, now: float) -> Draft:
        """Add a file to the part that it continues, or begin a new part with it."""
        own_lane, rank, tags = self._lanes.read(name, now)
        self._part_mistaken()
        lane = Lane(self._lanes.first if own_lane is None else own_lane, name.side)
        draft = self._with_folder(name.folder) or self._current.get(lane)
        if draft and self._is_same_file_again(draft, name, now):
            self._forget_from(draft, name.path)
        elif draft is None or not draft.is_continued_by(name, self._lanes.is_rewritten(name.path), now):
            draft = self._begin_part(lane, name, now)
        draft.has_rank |= own_lane is not None
        draft.part.tags += [
            f"{name.side} {tag}" for tag in tags if f"{name.side} {tag}" not in draft.part.tags
        ]
        self._adopt_loose(draft, name, now)
        draft.part.members.append(Member(name.path, "", Role.WEIGHTS, Content(Form.OPEN), rank))
        self._open[name.path] = draft
        self._wrote(draft, now)
        return draft

    def _part_mistaken(self) -> None:
        """Make a save of its own of each part whose number only passed for a rank."""
        mistaken = self._lanes.take_mistaken()
        for draft in self._recent if mistaken else ():
            names = [name for name in draft.names(Role.WEIGHTS) if name.unit.path in mistaken]
            if not names:
                continue
            part = draft.part
            part.tags = [f"{name.side} {mistaken[name.unit.path]}" for name in names]
            part.rank, part.followed = self._lanes.first, True
            for member in part.members:
                member.rank = None if read_name(member.path).rank is None else member.rank
            if self._current.get(draft.lane) is draft:
                del self._current[draft.lane]
            self._touch(part)

    def _close_weights(self, name: FileName, change: Change, now: float) -> None:
        draft = self._open[name.path]
        member = draft.find(name.path)
        if member and member.content.form is not Form.OPEN:
            draft.part.reopened = False
            self._touch(draft.part)
            grew = change.state is None or change.state.size > member.content.size
            if not (grew and self._held.only_grew(member)):
                draft = self._place_weights(name, now)
                member = draft.find(name.path)
        del self._open[name.path]
        if member is None:
            return
        self._hold(draft, member, change, now)
        if not member.content.size and member.content.form is Form.UNKNOWN:
            member.content.form = Form.TORN
        if member.content.is_tensor and not name.is_model:
            self._plain.add(name.path)
            self._disown(draft, [member])

    def _close_loose(self, name: FileName, change: Change, now: float) -> None:
        self.claimed.pop(name.path, None)
        loose = self._loose.setdefault(name.folder, {})
        loose.pop(name.path, None)
        for draft in self._current.values():
            old = draft.find(name.path)
            is_longer = old and change.state and change.state.size > old.content.size > 0
            if old and is_longer and not name.is_state and self._held.only_grew(old):
                self._plain.add(name.path)
                draft.part.logs.append(name.family)
                self._disown(draft, [old])
                return
        owner = self._owner_of_loose(name, change, now)
        if owner is None:
            loose[name.path] = _Loose(change, now, self._steps.total)
            return
        self._forget(owner, [member for member in owner.part.members if member.path == name.path])
        owner.leads.pop(name.path, None)
        self._add_loose(owner, change, Role.STATE, now)

    def _owner_of_loose(self, name: FileName, change: Change, now: float) -> Draft | None:
        """The part that a small file ends. None if it may rather open the next save."""
        if name.folder:
            draft = self._with_folder(name.folder)
            if draft:
                old = draft.find(name.path)
                return draft if old is None or not old.content.size else None
            return None
        text = change.link or (self._held.peek(change) if name.is_state else "")
        for draft in reversed(self._recent) if text else ():
            if any(layouts.points_to(text, member.path) for member in draft.part.members if member.key):
                if not draft.find(name.path) and (name.is_state or not draft.part.followed):
                    return draft
                break
        if layouts.is_pointer(name.path) and text and not self._current:
            # The weights are on other nodes.
            draft = self._begin_part(Lane(self._lanes.first, ""), name, now)
            draft.part.tags.append(f" {self._lanes.tag_of_pointer(text)}")
            return draft
        rank = name.rank if name.rank in self._lanes.ranks else self._lanes.first
        drafts = [draft for draft in self._current.values() if draft.lane.rank == rank and draft.part.members]
        drafts = drafts or [draft for draft in self._current.values() if draft.part.members]
        # It goes with a best.pt only if its name or its kind says so.
        drafts.sort(key=lambda d: (d.lane.side == name.side or name.is_companion, d.written_at), reverse=True)
        may_be_state = name.is_state or bool(change.link)
        is_familiar = may_be_state and any(draft.has_family(name.family) for draft in self._recent)
        return drafts[0] if drafts and drafts[0].is_ended_by(name, change, is_familiar, now) else None

    def _is_same_file_again(self, draft: Draft, name: FileName, now: float) -> bool:
        """Whether several ranks are writing one path, as a script does that forgets `if rank == 0`."""
        shared = len(self._lanes.ranks) > 1 and not draft.has_rank and name.rank is None
        again = shared and bool(draft.find(name.path)) and not draft.steps_since()
        if again and now - draft.written_at < AT_ONCE_SECONDS:
            self._lanes.uncount(name)
            return True
        return False

    def _begin_part(self, lane: Lane, name: FileName, now: float) -> Draft:
        previous = self._current.get(lane)
        for other_lane, draft in list(self._current.items()):
            is_side = bool(previous and not lane.side) and other_lane.side and other_lane.rank == lane.rank
            same_writer = self._lanes.counts_saves(name) and draft.has_family(name.family)
            if (
                other_lane == lane
                or is_side
                or (same_writer and name.rank is None and not name.bare_numbers[1:])
            ):
                draft.part.followed = True
                self._touch(self._current.pop(other_lane).part)
        followers = [m for m in (previous.part.members if previous else ()) if m.role is not Role.EXTRA]
        earlier = [read_name(member.path).family for member in followers]
        draft = Draft(
            self._new_part(lane.rank), lane, self._steps, self._steps.counts.copy(), self.stopping, earlier
        )
        self._current[lane] = draft
        self._recent.append(draft)
        if self._lanes.is_undecided(name):  # net-1.ckpt passes for rank 1's file, but may be a whole save
            lane = lane._replace(rank=self._lanes.first)
        if lane.rank == self._lanes.first:
            self.scores.saved(lane, draft.part, now)
            self._on_save(lane, draft.part, name.path)
        return draft

    def _adopt_loose(self, draft: Draft, weights: FileName, now: float) -> None:
        """Claim the small files that the script wrote ahead of these weights."""
        found = list(self._loose.pop(weights.folder, {}).values()) if weights.folder else []
        flat = self._loose.get("", {})
        families = {name.family for name in draft.names()}
        for path in reversed(list(flat)[-MOST_SMALL_FILES:]) if not draft.names(Role.WEIGHTS) else ():
            loose, name = flat[path], read_name(path)
            beside = posixpath.dirname(path) == posixpath.dirname(weights.path)
            just_now = loose.steps == self._steps.total and now - loose.time < TOGETHER_SECONDS
            if name.family in families or name.rank not in (None, weights.rank):
                continue
            if name.is_companion and not name.is_state:
                wanted = beside and not weights.folder
            else:
                usual = name.is_state or name.family in self._member_families
                wanted = (usual or (just_now and beside)) and name.side == weights.side
                wanted &= name.rank is not None or draft.lane.rank == self._lanes.first
            if wanted:
                families.add(name.family)
                found.insert(0, flat.pop(path))
        for loose in found:
            if not draft.find(loose.change.path):
                draft.leads[loose.change.path] = now - loose.time
                self._add_loose(draft, loose.change, Role.EXTRA, now)

    def _add_loose(self, draft: Draft, change: Change, role: Role, now: float) -> None:
        member = Member(change.path, "", role, Content(Form.OPEN), link=change.link)
        draft.part.members.append(member)
        self._member_families.add(read_name(change.path).family)
        self._hold(draft, member, change, now)

    def _hold(self, draft: Draft, member: Member, change: Change, now: float) -> None:
        self._held.drop([member.key])
        self._keys += 1
        # A key is never used twice, so a published manifest keeps its bytes.
        is_first = not member.key and change.path not in draft.seen
        draft.seen.add(change.path)
        member.key = f"{draft.part.id}/{'' if is_first else f'@{self._keys}/'}{storable(change.path)}"
        member.content = self._held.hold(member, change)
        self.claimed[change.path] = member.key
        self._released.discard(change.path)
        self._wrote(draft, now)
        if change.is_found:
            draft.found_at = now

    def _note_gone(self, name: FileName, event: Event, now: float) -> None:
        self._loose.get(name.folder, {}).pop(name.path, None)
        was_open = self._open.pop(name.path, None)
        key = self.claimed.pop(name.path, None)
        for draft in list(self._current.values()):
            member = draft.find(name.path)
            if member is None:
                continue
            draft.part.reopened &= was_open is None
            # A name that a file had only for a moment, and Trainer's note that a save is under way.
            passing = member is draft.part.members[-1] and event is Event.RENAMED_AWAY
            passing &= not draft.steps_since() and now - draft.written_at < TOGETHER_SECONDS
            unfinished = member.content.form in (Form.OPEN, Form.TORN) or layouts.marks_unfinished(name.path)
            if passing or unfinished:
                self._forget(draft, [member])
                return
        if key:
            self.deleted.append(key)

    def _is_data_burst(self, name: FileName, now: float) -> bool:
        """Dozens of files in one step, with names that say nothing of a model, are data."""
        if name.is_model:
            return False
        folder = posixpath.dirname(name.path)
        count, time, steps = self._bursts.get(folder, (0, now, 0))
        count = count + 1 if steps == self._steps.total and now - time < AT_ONCE_SECONDS else 1
        self._bursts[folder] = count, now, self._steps.total
        if count <= _MOST_IN_A_BURST + len(self._lanes.ranks):
            return False
        self._data_folders.add(folder)
        for draft in self._recent:
            weights = [member for member in draft.part.members if member.role is Role.WEIGHTS]
            self._disown(
                draft, [member for member in weights if not self._is_weights(read_name(member.path))]
            )
        return True

    def _with_folder(self, folder: str) -> Draft | None:
        return next((d for d in reversed(self._recent) if d.has_folder(folder)), None) if folder else None

    def _forget_from(self, draft: Draft, path: str) -> None:
        members = draft.part.members
        self._forget(draft, members[[member.path for member in members].index(path) :])

    def _forget(self, draft: Draft, members: Sequence[Member]) -> None:
        for member in list(members):
            draft.part.members.remove(member)
            self._held.drop([member.key])
            self._touch(draft.part)

    def _disown(self, draft: Draft, members: Sequence[Member]) -> None:
        """Make plain outputs of these members, and of the rest if no weights remain."""
        if members and len(draft.names(Role.WEIGHTS)) == sum(m.role is Role.WEIGHTS for m in members):
            self._withdraw(draft)
            return
        self._forget(draft, members)
        self._unclaim(members)

    def _withdraw(self, draft: Draft) -> None:
        members = list(draft.part.members)
        self._forget(draft, members)
        self._unclaim(members)
        draft.part.withdrawn = True
        self._touch(draft.part)
        if self._current.get(draft.lane) is draft:
            del self._current[draft.lane]

    def _unclaim(self, members: Sequence[Member]) -> None:
        for member in members:
            self._open.pop(member.path, None)
            self._member_families.discard(read_name(member.path).family)
            self.claimed.pop(member.path, None)
            self._release(member.path)

    def _wrote(self, draft: Draft, now: float) -> None:
        part = draft.part
        draft.written_at, draft.last_steps = now, self._steps.counts.copy()
        draft.doubtful_steps, draft.unfinished = Counter(), dict(self._steps.unfinished)
        part.survived = part.stepped = False
        part.steps = 0 if self._steps.counts else None
        self._touch(part)

    def _touch(self, part: Part) -> None:
        self.changed[part.id] = part

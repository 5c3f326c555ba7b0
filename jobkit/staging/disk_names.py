"""Names and links for disks that cannot hold what a Linux node can: those of Windows, and those that ignore case.

A name that does not fit gets a tag, as in "aux~1a2b3c4d.txt", so that no file takes another's place.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import posixpath
import re
import shutil
import unicodedata
from contextlib import suppress
from typing import Callable, Mapping, Sequence

from jobkit import system
from jobkit.storage import disk
from jobkit.units import count

_FORBIDDEN = re.compile(r'[<>:"\\|?*\x00-\x1f]')
_RESERVED = re.compile(
    r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\..*)?"
    r"|.*[. ]"
    r"|(?=[^.]{3,8}(\.[^.]{1,3})?\Z)[^.]+~[0-9]+(\..*)?",  # may be the DOS alias of a longer name
    re.IGNORECASE | re.DOTALL,
)
_LONGEST_UNTAGGED = 240  # bytes
_LONGEST_CHAIN = 40  # of links, as on Linux
EXAMPLES = 5


class DiskNames:
    """Gives each path of a source a path of its own on one disk.

    What lies in the `existing` folders keeps its name, so a file is never replaced by one that is spelled differently.
    """

    def __init__(self, ignores_case: bool, existing: Sequence[str] = ()) -> None:
        self.ignores_case = ignores_case
        self.is_plain = not (ignores_case or system.WINDOWS or system.MACOS)
        self.gave_way = False  # to something in `existing`
        self._existing = existing
        # folder -> folded name -> its spelling on the disk, and in the source if that is known
        self._taken: dict[str, dict[str, tuple[str, str | None]]] = {}

    @classmethod
    def of(cls, folder: str, existing: Sequence[str] = ()) -> DiskNames:
        """Find out what `folder` can hold. It need not exist yet."""
        return cls(ignores_case(folder), existing)

    def fit(self, path: str) -> str:
        """Return the place of a source's path. The first of two that clash keeps its name."""
        return path if self.is_plain else self._place(path, is_fitted=False)

    def refit(self, path: str) -> str:
        """Return the place of a path that another `DiskNames` has given, such as one for a single archive."""
        return path if self.is_plain else self._place(path, is_fitted=True)

    def _place(self, path: str, is_fitted: bool) -> str:
        place = ""
        for name in path.split("/"):
            place += (name and self._name_in(place, name, is_fitted)) + "/"
        return place[:-1]

    def _name_in(self, folder: str, name: str, is_fitted: bool) -> str:
        taken = self._taken.get(folder)
        if taken is None:
            taken = self._taken[folder] = {}
            for root in self._existing:
                with suppress(OSError):
                    taken.update((self._fold(n), (n, None)) for n in os.listdir(os.path.join(root, folder)))
        attempts = itertools.count(1 if _is_refused(name) else 0)
        while True:
            choice = _tagged(name, next(attempts))
            spelling, owner = taken.get(self._fold(choice), (choice, None))
            if spelling == choice and (is_fitted or owner in (None, name)):
                taken[self._fold(choice)] = choice, owner or name
                return choice
            self.gave_way = self.gave_way or owner is None

    def _fold(self, name: str) -> str:
        name = name if system.WINDOWS else unicodedata.normalize("NFD", name)
        return name.upper().casefold() if self.ignores_case else name


def _is_refused(name: str) -> bool:
    return system.WINDOWS and bool(_FORBIDDEN.search(name) or _RESERVED.fullmatch(name))


def _tagged(name: str, attempt: int) -> str:
    """The first tag depends on the stem alone, so that an image and its label still belong together."""
    if not attempt:
        return name
    stem = name[0] + name[1:].partition(".")[0]
    ending = name[len(stem) :].rstrip(". ")
    seed = stem if attempt == 1 else f"{name}/{attempt}"
    if len(name.encode("utf-8", "surrogatepass")) > _LONGEST_UNTAGGED:
        stem, ending = stem[:40], ending[-20:]
    tagged = f"{stem}~{hashlib.sha256(seed.encode('utf-8', 'surrogatepass')).hexdigest()[:8]}{ending}"
    return _FORBIDDEN.sub("_", tagged) if system.WINDOWS else tagged


def ignores_case(folder: str) -> bool:
    """Say whether "a" and "A" are one name in a folder, or in its nearest parent that exists."""
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    with suppress(OSError):
        with os.scandir(folder) as entries:
            name = next((entry.name for entry in entries if re.search("[A-Za-z]", entry.name)), None)
        if name is not None:  # others may be reading the folder, so nothing is written if this will do
            other = re.sub("[A-Za-z]", lambda letter: letter[0].swapcase(), name)
            if os.path.lexists(os.path.join(folder, other)):
                return other not in os.listdir(folder)
            if os.path.lexists(os.path.join(folder, name)):
                return False
        probe = disk.temporary_name(folder)
        os.close(disk.create(probe))
        try:
            return os.path.lexists(os.path.join(folder, os.path.basename(probe).upper()))
        finally:
            disk.discard(probe)
    return not system.LINUX


def describe_renamed(source: str, examples: Sequence[Sequence[str]], total: int) -> str:
    """Tell the user of the files that got another name. `examples` are pairs of the old path and the new."""
    pairs = ", ".join(f"{old!r} is {new!r}" for old, new in examples[:EXAMPLES])
    more = ", and the others also have a tag that starts with '~'" if total > len(examples[:EXAMPLES]) else ""
    return (
        f"Renamed {count(total, 'file')} of {source}, since this disk forbids the name or takes it for another: "
        f"{pairs}{more}."
    )


def link_end(path: str, target: str) -> str:
    """Return the path that a link at `path` leads to."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), target))


def fit_link(path: str, target: str, fit: Callable[[str], str]) -> str:
    """Return the target for a link at `path`, once both ends are in the places that `fit` gives them."""
    end = link_end(path, target)
    if end == "." or end.split("/")[0] == ".." or (fit(end), fit(path)) == (end, path):
        return target
    return posixpath.relpath("/" + fit(end), "/" + posixpath.dirname(fit(path)))


def link_or_copy(original: str, path: str) -> None:
    """Give a file a second name or, where the disk has no hard links, a copy."""
    with suppress(FileNotFoundError):
        system.unlink(path)  # it may be a second name of another file
    try:
        os.link(original, path)
    except OSError:
        shutil.copy(original, path)


def stand_in_for_links(root: str, links: Mapping[str, str]) -> None:
    """Put in each link's place what it leads to, for Windows, where making a link takes a privilege.

    One that leads to nothing, or in a circle, becomes a file that holds its target, as it does with git.
    """
    ends = {path: link_end(path, target) for path, target in links.items()}

    def write_target(path: str) -> None:
        del ends[path]
        os.makedirs(os.path.dirname(root + path), exist_ok=True)
        disk.discard(root + path)
        with open(root + path, "wb") as file:
            file.write(os.fsencode(links[path]))

    for _ in range(_LONGEST_CHAIN):
        unfinished = {".", *ends}.union(*map(_parents, ends))
        ready = [path for path, end in ends.items() if end not in unfinished and os.path.exists(root + end)]
        for path in ready:
            end = root + ends.pop(path)
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            if os.path.isdir(end):
                shutil.copytree(end, root + path, copy_function=link_or_copy, dirs_exist_ok=True)
            else:
                link_or_copy(end, root + path)
        if not ready:  # these hold up the links to the folders that they lie in
            waiting = {path for path, end in ends.items() if not ends.keys().isdisjoint(_parents(end))}
            for path, end in list(ends.items()):
                if end in (".", path, *_parents(path)) or not (end in unfinished or path in waiting):
                    write_target(path)
    for path in list(ends):
        write_target(path)


def _parents(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]

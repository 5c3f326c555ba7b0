"""A file that only its owner could reach stays so in its copies, although a bucket has no folders."""

from __future__ import annotations

import os
import posixpath
import stat

from jobkit import system
from jobkit.storage.disk import give_mode
from jobkit.storage.store import PRIVATE


class ClosedFolders:
    """Tells which files of a tree lie in a folder that only its owner may enter. It looks at each folder once.

    What lies above the tree does not count: where home folders are closed, nothing could be shared.
    """

    def __init__(self, root: str | os.PathLike[str], *, root_counts: bool = True) -> None:
        self._root = root
        self._known = {"": root_counts and _is_closed(root)}

    def hold(self, path: str) -> bool:
        """Say whether the file at this path in the tree is in such a folder."""
        folder = posixpath.dirname(path)
        if folder not in self._known:
            self._known[folder] = self.hold(folder) or _is_closed(os.path.join(self._root, folder))
        return self._known[folder]


def keep_private(path: str | os.PathLike[str], private: bool = True) -> None:
    """Close a copy to others if its original was. Not every way to a bucket carries a mode."""
    if private:
        give_mode(os.fspath(path), PRIVATE)


def _is_closed(folder: str | os.PathLike[str]) -> bool:
    try:
        return system.HAS_MODES and not os.stat(folder).st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    except OSError:  # whoever reads the file reports that
        return False

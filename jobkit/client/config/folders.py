"""Where jobkit finds things on the user's machine: its home, its templates, and the paths that users write."""

from __future__ import annotations

import os
import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2]


def config_dir() -> Path:
    """Return the folder that holds the profiles."""
    return _home() or _xdg("XDG_CONFIG_HOME", ".config")


def data_dir() -> Path:
    """Return the folder for what jobkit keeps between commands."""
    return _home() or _xdg("XDG_DATA_HOME", ".local/share")


def default_bucket() -> Path:
    """Return the folder that stores runs when no bucket is named."""
    return data_dir() / "bucket"


def templates_dir() -> Path:
    """Return the folder of the built-in templates."""
    return _shipped("templates")


def template_names() -> list[str]:
    """List the templates that can be run. One whose name starts with _ is only a base for others."""
    return sorted(path.stem for path in templates_dir().glob("[!_.]*.yaml"))


def entrypoints_dir() -> Path:
    """Return the code folder of the built-in templates."""
    return _shipped("entrypoints")


def boot_file() -> Path:
    """Return the file that every backend starts first on a node."""
    return entrypoints_dir() / "boot.py"


def local_path(text: str, folder: Path) -> Path:
    """Make a written path absolute, starting from `folder`. One with backslashes works everywhere."""
    path = os.path.join(folder, os.path.expanduser(text))
    if "\\" in text and not os.path.lexists(path):
        path = os.path.join(folder, os.path.expanduser(text.replace("\\", "/")))
    return Path(os.path.abspath(path))


def slashed_pattern(pattern: str) -> str:
    """Read a pattern's backslashes as Windows means them, except where they escape a space, a bracket, # or !."""
    if "\\" not in pattern or "/" in pattern:
        return pattern
    return re.sub(
        r"(?<![^!])\./", "/", re.sub(r"(\\[][ #!\\]|^\\[*?])|\\", lambda match: match[1] or "/", pattern)
    )


def _home() -> Path | None:
    home = os.environ.get("JOBKIT_HOME")
    return Path(home).expanduser().absolute() if home else None


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "jobkit"


def _shipped(name: str) -> Path:
    """Find a folder that comes with jobkit: inside the package when installed, and beside it in a checkout."""
    installed = PACKAGE / name
    return installed if installed.is_dir() else PACKAGE.parent / name

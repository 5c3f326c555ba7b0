"""Finds backends: the built-in ones, and others by the entry point group `jobkit.backends`."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, cast

from jobkit import backends
from jobkit.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

    from pydantic import BaseModel

    from jobkit.backends.base import Backend


def backend_names() -> list[str]:
    """Return the names of the built-in and the installed backends."""
    return sorted({*_built_in(), *_plugins().names})


def backend_class(name: str) -> type[Backend]:
    """Import and return the backend of this name."""
    if name in _built_in():
        return cast("type[Backend]", importlib.import_module(f"{backends.__name__}.{name}.backend").BACKEND)
    names = backend_names()
    if name not in names:
        raise UsageError(
            f"There is no backend '{name}'.{did_you_mean(name, names)} The backends are: {', '.join(names)}."
        )
    return cast("type[Backend]", _plugins()[name].load())


def options_model(name: str) -> type[BaseModel]:
    """Return the model that checks `options.<name>`."""
    return backend_class(name).options_model()


def _built_in() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg]


def _plugins() -> EntryPoints:
    from importlib.metadata import entry_points

    return entry_points(group="jobkit.backends")

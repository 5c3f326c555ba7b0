"""A job between validation and resolution: its values, where each was written, and the warnings so far."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from jobkit.client.jobfile.layers import Layer
from jobkit.client.jobfile.tree import Place, Tree, locate, merge
from jobkit.client.jobfile.validation import validate


class Draft:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.file = next(layer.place for layer in reversed(layers) if not layer.place.is_flag)
        self.tree = merged(layers)
        self.spec = validate(self.tree, self.file)
        self.warnings = [warning for layer in layers for warning in layer.warnings]

    def at(self, *path: str | int) -> Place:
        return locate(self.tree, path, self.file)

    def warn(self, place: Place, message: str) -> None:
        self.warnings.append(f"{place}: {message}")


def merged(layers: Sequence[Layer]) -> Tree:
    """Flags come last and count as one layer, so that one never outdates another."""
    flags: Tree = reduce(merge, (layer.tree for layer in layers if layer.place.is_flag), {})
    files = (layer.tree for layer in layers if not layer.place.is_flag)
    return reduce(_over, [*files, flags], {})


def _over(earlier: Tree, later: Tree) -> Tree:
    old, new = earlier.get("options"), later.get("options")
    if isinstance(old, dict) and isinstance(new, dict):
        current = {name: _still_current(name, values, new.get(name)) for name, values in old.items()}
        earlier = {**earlier, "options": current}
    tree: Tree = merge(earlier, later)
    return tree


def _still_current(backend: str, earlier: Any, later: Any) -> Any:
    """What is malformed stays, for validation to report."""
    from jobkit.backends.registry import backend_class, backend_names

    if not (isinstance(earlier, dict) and isinstance(later, dict) and backend in backend_names()):
        return earlier
    outdated = backend_class(backend).outdated_options(earlier, later)
    return {key: value for key, value in earlier.items() if key not in outdated}

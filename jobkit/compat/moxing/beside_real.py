"""Lets an image's own moxing serve every call but those on the run's output URL, which go to the stand-in.

What the real one wrote there would pass the agent by, so no checkpoint would be committed and no secret masked.
"""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType
from typing import Any, Callable, Iterable

from jobkit.compat.job_facts import job_facts
from jobkit.compat.moxing import file as stand_in
from jobkit.compat.urls import below, is_url
from jobkit.model.run import RunPaths
from jobkit.storage.drivers import mox
from jobkit.storage.keys import NO_KEYS
from jobkit.storage.location import parse
from jobkit.storage.settings import StorageSettings

_PARENTS = ("", ".framework", ".mindspore", ".mxnet", ".pytorch", ".tensorflow")


def divert_output_url() -> None:
    """Put a module in the place of `moxing.file`. The real one stays as it is, for its own calls and jobkit's."""
    if mox.why_unusable():
        return
    settings, run = StorageSettings(), parse(job_facts().run_url)
    if (
        not run.is_local
        and settings.chosen_driver() == "auto"
        and settings.locate(run.scheme).keys == NO_KEYS
    ):
        os.environ["JOBKIT_STORAGE_DRIVER"] = "moxing"  # the agent uses channels, which a rank cannot read
    real = sys.modules["moxing"].file
    front = ModuleType(real.__name__)
    vars(front).update(vars(real), __wrapped__=real, __getattr__=functools.partial(getattr, real))
    for name in set(stand_in.__all__) - {"set_auth"}:
        call = getattr(real, name, None)
        if call and not name.endswith("Exception"):
            setattr(front, name, _in_front_of(real, name))
    for name in (f"moxing{parent}" for parent in _PARENTS):
        if getattr(sys.modules.get(name), "file", None) is real:
            vars(sys.modules[name])["file"] = front
        if sys.modules.get(f"{name}.file") is real:
            sys.modules[f"{name}.file"] = front


def _in_front_of(real: Any, name: str) -> Callable[..., Any]:
    theirs, ours = getattr(real, name), getattr(stand_in, name)
    missing = getattr(real, "MoxFileNotExistsException", stand_in.MoxFileNotExistsException)

    @functools.wraps(theirs, updated=())
    def call(*arguments: Any, **keywords: Any) -> Any:
        paths = arguments[: 2 if name in ("copy", "copy_parallel", "rename") else 1]
        if not _names_output([*paths, *(value for key, value in keywords.items() if key != "data")]):
            return theirs(*arguments, **keywords)
        try:
            return ours(*arguments, **keywords)
        except stand_in.MoxFileNotExistsException as error:
            raise missing(error.strerror or "") from error  # the class that the script catches

    def shift(*arguments: Any, **keywords: Any) -> None:
        stand_in.shift("mox", "os")
        theirs(*arguments, **keywords)
        if arguments[:1] != ("mox",):
            stand_in.shift_for(lambda value: _names_output([value]))

    def make(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = _names_output([*arguments[:1], *keywords.values()])
        return call(*arguments, **keywords) if is_ours else object.__new__(kind)

    if isinstance(theirs, type):
        return type(name, (theirs,), {"__new__": make})
    return shift if name == "shift" else call


def _names_output(values: Iterable[Any]) -> bool:
    output = RunPaths(job_facts().run_url).output
    return any(is_url(value) and below(value, output) is not None for value in values)

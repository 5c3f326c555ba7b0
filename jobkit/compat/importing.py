"""Makes a name import the image's or the project's own module if there is one, and else jobkit's."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from jobkit.compat.job_facts import job_facts

# On the ranks' PYTHONPATH, and nowhere else.
STAND_INS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")


def stand_in(name: str) -> None:
    """Replace the module being imported with the real one, or else with the stand-in.

    The stand-ins come first on the path, so that an image's moxing is loaded from here too.
    """
    spec = _find_real(name)
    if spec is None:
        shim = sys.modules[name] = importlib.import_module(f"jobkit.compat.{name}")
        for alias, module in getattr(shim, "SUBMODULES", {}).items():
            sys.modules[f"{name}.{alias}"] = module
        return
    sys.modules[name] = importlib.util.module_from_spec(spec)
    if spec.loader is not None:
        spec.loader.exec_module(sys.modules[name])
    if name == "moxing" and job_facts().run_url:
        importlib.import_module("jobkit.compat.moxing.beside_real").divert_output_url()
    if name == "moxing" and job_facts().url_map:
        sys.stderr.write(f"jobkit: 'url_map' has no effect on the image's own moxing ({spec.origin}).\n")


def _find_real(name: str) -> ModuleSpec | None:
    path = [entry for entry in sys.path if not _holds_stand_ins(entry)]
    for finder in sys.meta_path:
        if finder is PathFinder:
            spec = PathFinder.find_spec(name, path)
        else:
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
        if spec is not None and _is_real(spec):
            return spec
    return None


def _holds_stand_ins(folder: str) -> bool:
    """Recognise the stand-ins' folder by its name, since a job started from within a job has two of them."""
    return str(folder).rstrip("/").endswith("/jobkit/compat/path")


def _is_real(spec: ModuleSpec) -> bool:
    if spec.origin and spec.origin != "namespace":
        return not _holds_stand_ins(os.path.dirname(spec.origin))
    folders = spec.submodule_search_locations or []  # a folder of data is no package
    return any(name.endswith(".py") for folder in folders for name in os.listdir(folder))

"""Launch training jobs, feed them from a bucket and bring every checkpoint home."""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobkit.api.functions import compare as compare
    from jobkit.api.functions import get_run as get_run
    from jobkit.api.functions import get_sweep as get_sweep
    from jobkit.api.functions import list_runs as list_runs
    from jobkit.api.functions import report as report
    from jobkit.api.functions import submit as submit
    from jobkit.api.functions import sweep as sweep
    from jobkit.api.run_handle import RunHandle as RunHandle
    from jobkit.api.sweep_handle import SweepHandle as SweepHandle
    from jobkit.client.runs.comparison import Comparison as Comparison
    from jobkit.client.runs.curves import Curve as Curve
    from jobkit.client.runs.state import RunStatus as RunStatus
    from jobkit.client.runs.sweeps import SweepStatus as SweepStatus
    from jobkit.errors import JobkitError as JobkitError
    from jobkit.errors import UsageError as UsageError
    from jobkit.errors import WaitTimeoutError as WaitTimeoutError

__version__ = "0.2.0"

# Imported on first use: a container has neither the client nor its libraries.
_PUBLIC = {
    "compare": "jobkit.api.functions",
    "get_run": "jobkit.api.functions",
    "get_sweep": "jobkit.api.functions",
    "list_runs": "jobkit.api.functions",
    "report": "jobkit.api.functions",
    "submit": "jobkit.api.functions",
    "sweep": "jobkit.api.functions",
    "Comparison": "jobkit.client.runs.comparison",
    "Curve": "jobkit.client.runs.curves",
    "RunHandle": "jobkit.api.run_handle",
    "RunStatus": "jobkit.client.runs.state",
    "SweepHandle": "jobkit.api.sweep_handle",
    "SweepStatus": "jobkit.client.runs.sweeps",
    "JobkitError": "jobkit.errors",
    "UsageError": "jobkit.errors",
    "WaitTimeoutError": "jobkit.errors",
}


def __getattr__(name: str) -> object:
    if name == "job":
        return importlib.import_module("jobkit.job")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'jobkit' has no attribute '{name}'")
    if _PUBLIC[name] != "jobkit.errors":
        _give_way_to_installed()
    return getattr(importlib.import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return [*_PUBLIC, "job", "__version__"]


def _give_way_to_installed() -> None:
    """In a job, the agent's copy of this package comes first and has no client. Load the installed one instead.

    The two may be different releases, so none of their modules are mixed.
    """
    runtime = os.path.dirname(os.path.dirname(__file__))
    if os.path.isdir(os.path.join(runtime, "jobkit", "client")) or runtime not in sys.path:
        return
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry != runtime]
    specs = (finder.find_spec("jobkit", None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if not any(spec and spec.origin for spec in specs):
        sys.path[:] = path
        raise ImportError(
            f"This needs jobkit installed for {sys.executable}. A job has only jobkit.job without that."
        )
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in inherited if entry != runtime)
    for name in [name for name in sys.modules if name.partition(".")[0] == "jobkit"]:
        del sys.modules[name]
    importlib.import_module("jobkit")


def _is_the_command() -> bool:
    """Whether this process is `jobkit` or `python -m jobkit`."""
    argv: list[str] = getattr(sys, "argv", None) or [""]
    program, *arguments = argv
    if program == "-m":  # the module's name stands just before its arguments
        original: list[str] = getattr(sys, "orig_argv", [])
        program = original[-len(arguments) - 1] if len(original) > len(arguments) else ""
    return os.path.basename(program) == "jobkit"


if _is_the_command():
    _give_way_to_installed()

"""The settings that a sweep tries: a grid, random draws, or each draw at every point of a grid."""

from __future__ import annotations

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from jobkit.client.config.assignments import as_text
from jobkit.errors import UsageError, did_you_mean

MAX_RUNS = 5000

Point = dict[str, str]
Axes = Mapping[str, str | Sequence[object]] | Sequence[str]
Draw = Callable[[random.Random], str]

_TRIES_FOR_A_DRAW = 20
_RANGES = ("uniform", "log", "int")
_ONE_VALUE = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|(\[[^\]]*\])|([^,]*?))\s*(,|\Z)""", re.DOTALL)


def sweep_points(grid: Axes = (), ranges: Axes = (), draws: int | None = None, seed: int = 0) -> list[Point]:
    """List the settings of each run. The same arguments give the same points, and more draws only add to them."""
    listed = {key: _values("--grid", key, values) for key, values in _axes("--grid", grid).items()}
    drawn = {key: _drawer(key, values) for key, values in _axes("--random", ranges).items()}
    if not (listed or drawn):
        raise UsageError("Say what to vary, as in --grid lr=0.1,1,30 or --random lr=log:1e-4:1 --draws 8.")
    if bool(drawn) != (draws is not None) or (draws is not None and draws < 1):
        raise UsageError("--random and --draws go together, as in --random lr=log:1e-4:1 --draws 8.")
    if seed and not drawn:
        raise UsageError(f"--seed picks the draws of --random. For the script's own seed: --set seed={seed}")
    if both := [key for key in listed if key in drawn]:
        raise UsageError(f"'{both[0]}' is in both --grid and --random. Keep one of the two.")
    size = math.prod(map(len, listed.values())) * (draws or 1)
    if size > MAX_RUNS:
        runs = f"{size:,}" if size < 10**18 else f"about 1e{int(math.log10(size))}"
        raise UsageError(f"This sweep has {runs} runs, over the limit of {MAX_RUNS:,}. Try fewer values.")
    corners = [dict(zip(listed, values, strict=True)) for values in itertools.product(*listed.values())]
    return [corner | sample for sample in _distinct_draws(drawn, draws or 1, seed) for corner in corners]


def _distinct_draws(drawn: Mapping[str, Draw], draws: int, seed: int) -> list[Point]:
    """A second run with the same values would teach nothing. Few choices may give fewer draws than asked."""
    found: dict[tuple[str, ...], Point] = {}
    for number in range(draws * _TRIES_FOR_A_DRAW):
        sample = {key: draw(random.Random(f"{seed}/{number}/{key}")) for key, draw in drawn.items()}
        found[tuple(sample.values())] = sample
        if len(found) == draws:
            break
    return list(found.values())


def _axes(flag: str, axes: Axes) -> dict[str, str | Sequence[object]]:
    if isinstance(axes, Mapping):
        return dict(axes)
    found: dict[str, str | Sequence[object]] = {}
    for assignment in [axes] if isinstance(axes, str) else axes:
        key, equals, text = assignment.partition("=")
        if not (key.strip() and equals):
            raise UsageError(f"{flag} takes KEY=VALUES, as in {flag} lr=0.1,1,30.")
        if key.strip() in found:
            raise UsageError(f"{flag} {key} is given twice. List all its values once, with commas.")
        found[key.strip()] = text
    return found


def _values(flag: str, key: str, given: str | Sequence[object]) -> list[str]:
    each = _split(flag, key, given) if isinstance(given, str) else map(as_text, given)
    values = list(itertools.islice(each, MAX_RUNS + 1))  # it may be range(10**12)
    if len(values) > MAX_RUNS:
        raise UsageError(
            f"{flag} {key} has more values than a sweep's limit of {MAX_RUNS:,} runs. "
            f"Draw from a range instead, as in --random {key}=int:LOW:HIGH."
        )
    if not values:
        raise UsageError(f"{flag} {key} has no values. List them with commas, as in lr=0.1,1.")
    [(twice, times)] = Counter(values).most_common(1)
    if times > 1:
        raise UsageError(f"{flag} {key} lists '{twice}' twice. To repeat a run, vary its seed.")
    return values


def _split(flag: str, key: str, text: str) -> Iterator[str]:
    """Split at commas, except those in quotes or brackets."""
    for match in _ONE_VALUE.finditer(text):
        bare = match[4]
        if bare == "":
            raise UsageError(
                f'{flag} {key} has an empty value. Remove the spare comma, or write "" for none.'
            )
        if bare and ("，" in bare or bare.startswith(("[", '"', "'"))):
            raise UsageError(
                f"{flag} {key}: cannot read '{bare}'. Separate values with plain commas, close each bracket, "
                "and put quotes around a value that holds a comma."
            )
        yield next(group for group in match.groups() if group is not None)
        if not match[5]:
            break


def _drawer(key: str, given: str | Sequence[object]) -> Draw:
    if isinstance(given, str) and "," not in given:
        return _range(key, given)
    choices = _values("--random", key, given)
    # Only random() is promised to give the same numbers in every version of Python.
    return lambda source: choices[int(source.random() * len(choices))]


def _range(key: str, text: str) -> Draw:
    kind, *ends = text.strip().split(":")
    if kind not in _RANGES or len(ends) != 2:
        hint = "" if kind in _RANGES else did_you_mean(kind, _RANGES)
        raise UsageError(
            f"--random {key} takes uniform:LOW:HIGH, log:LOW:HIGH, int:LOW:HIGH or choices with commas.{hint}"
        )
    try:
        low, high = map(int if kind == "int" else float, ends)
        in_order = low < high and math.isfinite(high - low)
    except (ValueError, OverflowError):
        in_order = False
    if not in_order:
        numbers = "whole numbers" if kind == "int" else "numbers"
        raise UsageError(f"--random {key}: '{text}' needs two {numbers}, the smaller first.")
    if kind == "int":
        return lambda source: str(int(low) + int(source.random() * (high - low + 1)))
    if kind == "uniform":
        return lambda source: _rounded(low + source.random() * (high - low), low, high)
    if low <= 0:
        raise UsageError(f"--random {key}: a log range must start above 0.")
    span = math.log(high) - math.log(low)
    return lambda source: _rounded(math.exp(math.log(low) + source.random() * span), low, high)


def _rounded(value: float, low: float, high: float) -> str:
    """Round to four digits, or to more where the range is too narrow for four."""
    digits = 4 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    return repr(min(high, max(low, float(f"{value:.{digits}g}"))))

"""Looks into weight files and converts them, with the code that the templates load weights by."""

from __future__ import annotations

import importlib
import importlib.util
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobkit.client.config.folders import entrypoints_dir
from jobkit.client.config.session import Session, split_reference
from jobkit.client.runs import pytorch_files
from jobkit.client.runs.pull import Puller
from jobkit.client.runs.sweeps import find_checkpoint
from jobkit.errors import CorruptError, UsageError
from jobkit.staging.disk_names import DiskNames
from jobkit.staging.placeholders import refuse_pointer_file
from jobkit.storage.location import parse
from jobkit.storage.progress import Progress
from jobkit.units import some

_PACKAGE = "_jobkit_weights"
_ARRAY_SUFFIXES = (".ckpt", ".safetensors", ".npz")
_INDEX = ".safetensors.index.json"
_TRAINING_STATE = re.compile(r"^(optim|scheduler|scaler|sampler|rng_state|random_states|training_args)|-opt-")


@dataclass(frozen=True)
class TensorInfo:
    """What `jobkit ckpt inspect` shows of one tensor."""

    name: str
    dtype: str
    shape: list[int]
    values: int
    finite: bool | None  # None in a PyTorch file, whose data is not read


@dataclass(frozen=True)
class WeightFile:
    """What `jobkit ckpt inspect` shows of one file."""

    path: str
    tensors: list[TensorInfo]
    fields: dict[str, Any]  # the plain values beside the tensors, such as the epoch
    problem: str | None = None


@contextmanager
def local_copy(
    session: Session, source: str, on_progress: Callable[[Progress], None], *, whole: bool = False
) -> Iterator[Path]:
    """Give a path on this machine for `source`, which is a path, an object's URL, or RUN[:CHECKPOINT].

    Of a checkpoint that has several loose files, that is the main one, or with `whole` a folder of them all.
    """
    if "://" not in source and Path(source).expanduser().exists():
        yield Path(source).expanduser()
        return
    _module("files")  # before a long download
    selector = split_reference(source)[1]
    # An error's traceback keeps a file mapped, and Windows then refuses to delete it.
    with tempfile.TemporaryDirectory(prefix="jobkit-", ignore_cleanup_errors=True) as folder:
        if selector is None and source.endswith((*_ARRAY_SUFFIXES, *pytorch_files.SUFFIXES)):
            path = Path(folder, DiskNames.of(folder).fit(parse(source).key.rpartition("/")[2]))
            if session.storage.stat(source) is None:
                raise UsageError(f"There is no file {source}.")
            session.storage.download_file(source, path)
            yield path
        else:
            owner, run, selector = find_checkpoint(session, source)
            puller = Puller(owner.storage, run, owner.notify, on_progress)
            pulled = puller.checkpoint(selector or "latest", Path(folder))
            try:
                yield Path(folder) if whole and pulled.files > 1 and pulled.path.is_file() else pulled.path
            except UsageError as error:  # the temporary folder means nothing to the user
                raise UsageError(str(error).replace(folder, source)) from error


def describe(path: Path) -> tuple[list[WeightFile], list[str]]:
    """Describe a weight file, or each one in a folder. Also return the names of the folder's other files."""
    if not path.is_dir():
        refuse_pointer_file(path)
        if not _holds_weights(path):
            raise UsageError(
                f"Cannot read weights from {path}: expected a PyTorch, .ckpt, .safetensors or .npz file."
            )
        return [_describe_file(path, path.name)], []
    described, others = [], []
    for name, file in _files_in(path).items():
        try:
            refuse_pointer_file(file)
            if _holds_weights(file):
                described.append(_describe_file(file, name))
            else:
                others.append(name)
        except (CorruptError, UsageError) as error:
            described.append(WeightFile(name, [], {}, str(error).replace(str(file), name)))
    return described, others


def _files_in(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def _holds_weights(path: Path) -> bool:
    return path.suffix in _ARRAY_SUFFIXES or pytorch_files.is_pytorch_file(path)


def _describe_file(path: Path, name: str) -> WeightFile:
    if pytorch_files.is_pytorch_file(path):
        found, fields = pytorch_files.describe(path)
        tensors = [TensorInfo(one.name, one.dtype, one.shape, math.prod(one.shape), None) for one in found]
        return WeightFile(name, tensors, fields)
    weights = _module("files").read_weights(path)
    numpy = importlib.import_module("numpy")
    tensors = [
        TensorInfo(
            key,
            str(array.dtype),
            list(array.shape),
            int(array.size),
            array.dtype.kind not in "fc" or bool(numpy.isfinite(array).all()),
        )
        for key, array in weights.items()
    ]
    return WeightFile(name, tensors, {})


def convert(
    source: Path,
    dest: Path,
    *,
    keep: Sequence[str],
    drop: Sequence[str],
    strip: str,
    rename: Sequence[str],
    add: str,
    tie: Sequence[str],
) -> tuple[int, int]:
    """Write the weights to `dest` under changed keys. Return how many tensors were read, and how many written."""
    files, rules = _module("files"), _module("rules")
    weights = _read_model(_model_in(source) if source.is_dir() else source)
    for prefix in [*keep, *drop, strip]:
        if not any(name.startswith(prefix) for name in weights):
            raise UsageError(f"No key begins with '{prefix}'. The file has {some(weights)}.")
    converted = rules.KeyRules(keep, drop, strip, rules.pairs(rename), add, rules.pairs(tie)).apply(weights)
    dest.parent.mkdir(parents=True, exist_ok=True)
    files.write_weights(converted, dest)
    return len(weights), len(converted)


def _model_in(folder: Path) -> Path:
    """Find a save's one model: a file, or the index of a sharded one."""
    files = _files_in(folder).values()
    indexes = [file for file in files if file.name.endswith(_INDEX)]
    shards = {shard for index in indexes for shard in _shards(index).values()}
    found = [*indexes, *(file for file in files if file not in shards and _holds_weights(file))]
    models = [file for file in found if not _TRAINING_STATE.search(file.name)] or found
    convertible = [file for file in models if not pytorch_files.is_pytorch_file(file)] or models
    if len(convertible) == 1:
        return convertible[0]
    if not convertible:
        raise UsageError(f"{folder} holds no .ckpt, .safetensors or .npz file.")
    names = [file.relative_to(folder).as_posix() for file in convertible]
    raise UsageError(
        f"{folder} holds several models: {', '.join(names[:8])}{' and more' if names[8:] else ''}. "
        "Give the path of one. For a run's checkpoint, `jobkit pull` it first."
    )


def _read_model(path: Path) -> dict[str, Any]:
    files = _module("files")
    if path.name.endswith(_INDEX):
        shards = _shards(path)
        parts = {shard: files.read_weights(shard) for shard in set(shards.values())}
        for name, shard in shards.items():
            if name not in parts[shard]:
                raise CorruptError(f"{path} places '{name}' in {shard.name}, which does not hold it.")
        return {name: parts[shard][name] for name, shard in shards.items()}
    if pytorch_files.is_pytorch_file(path):
        raise UsageError(
            f"{path} is a PyTorch file, which can be inspected but not converted. "
            "Save the model with safetensors.torch.save_file, and convert that."
        )
    return dict(files.read_weights(path))


def _shards(index: Path) -> dict[str, Path]:
    """Read which file holds each tensor of a sharded model."""
    try:
        shards = {
            name: index.with_name(file) for name, file in json.loads(index.read_bytes())["weight_map"].items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CorruptError(f"{index} does not map tensors to the files beside it.") from None
    for shard in set(shards.values()):
        if not shard.is_file():
            raise CorruptError(
                f"{index} names {shard.name}, which is missing. Put all the files of the model in one folder."
            )
    return shards


def _module(name: str) -> Any:
    """Import the templates' code by path: a checkout has entrypoints/ beside the package, and a wheel inside."""
    if importlib.util.find_spec("numpy") is None:
        raise UsageError("Reading weight files needs NumPy. Run: pip install numpy")
    if _PACKAGE not in sys.modules:
        spec = importlib.util.spec_from_file_location(_PACKAGE, entrypoints_dir() / "weights" / "__init__.py")
        assert spec
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")

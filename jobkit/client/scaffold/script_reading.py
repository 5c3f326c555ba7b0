"""Reads a script, the modules that it imports and the flags that they define, without running any of it."""

from __future__ import annotations

import ast
import os
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from jobkit.errors import UsageError
from jobkit.storage.text_files import read_text, require_decoded
from jobkit.units import format_size

N = TypeVar("N", bound=ast.AST)

_TRAINER_FLAGS = ("--output_dir", "--resume_from_checkpoint")
_LONGEST_SCRIPT = 8 << 20


class Finding(NamedTuple):
    """A warning about one line of the user's code."""

    file: str
    line: int
    kind: str
    message: str


@dataclass(frozen=True)
class Flag:
    """One argument that the script takes, as its argparse call describes it."""

    spelling: str  # "--lr", "-b", or a positional's name
    file: str
    line: int
    type: str = ""  # as written
    action: str = ""
    default: Any = None
    help: str = ""
    choices: tuple[Any, ...] = ()
    nargs: Any = None
    required: bool = False

    @property
    def name(self) -> str:
        return self.spelling.lstrip("-")

    @property
    def dest(self) -> str:
        return self.name.replace("-", "_").lower()


@dataclass
class Project:
    """A script, the modules of its folder that it imports, and the flags that they define."""

    script: str  # from the code folder
    folder: Path
    modules: dict[str, ast.Module] = field(default_factory=dict)
    flags: list[Flag] = field(default_factory=list)
    problems: list[Finding] = field(default_factory=list)

    def nodes(self, kind: type[N]) -> Iterator[tuple[str, N]]:
        """Yield every syntax node of one kind, with its file."""
        for file, module in self.modules.items():
            yield from ((file, node) for node in ast.walk(module) if isinstance(node, kind))

    def calls(self, *names: str) -> Iterator[tuple[str, ast.Call]]:
        """Yield every call of a function with one of these names, with its file."""
        return ((file, call) for file, call in self.nodes(ast.Call) if last_name(call.func) in names)

    def imports(self) -> Iterator[tuple[str, int, str]]:
        """Yield the file, the line and the dotted name of every import."""
        for file, node in self.nodes(ast.Import):
            yield from ((file, node.lineno, alias.name) for alias in node.names)
        for file, source in self.nodes(ast.ImportFrom):
            yield from ((file, source.lineno, f"{source.module}.{alias.name}") for alias in source.names)

    def uses(self, *packages: str) -> bool:
        """Tell whether any module imports from one of these packages."""
        return any(f"{name}.".startswith(f"{start}.") for _, _, name in self.imports() for start in packages)

    def texts(self) -> Iterator[tuple[str, int, str]]:
        """Yield the file, the line and the text of every one-line string and default."""
        for file, node in self.nodes(ast.Constant):
            if isinstance(node.value, str) and "\n" not in node.value:
                yield file, node.lineno, node.value
        yield from ((flag.file, flag.line, flag.default) for flag in self.flags if type(flag.default) is str)

    def named_files(self) -> Iterator[Path]:
        """Yield the project's files that its strings name, from their own module's folder or the script's."""
        for file, _, text in self.texts():
            for start, name in ((file, text), (self.script, text.lstrip("./"))):
                path = Path(os.path.normpath((self.folder / start).parent / name))
                if path.is_relative_to(self.folder) and os.path.isfile(path):
                    yield path

    def makes_flags(self) -> bool:
        """Tell whether the script computes the names of some flags, as the model zoo's do."""
        return any(literal(argument(call, 0)) is None for _, call in self.calls("add_argument"))

    def text_of(self, file: str, node: ast.expr | None) -> str | None:
        """Return the text that an expression starts out as, where a constant or a default settles it."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            left, right = self.text_of(file, node.left), self.text_of(file, node.right)
            return None if left is None or right is None else left + right
        if isinstance(node, ast.Name):
            assignments = (item for item in ast.walk(self.modules[file]) if isinstance(item, ast.Assign))
            values = [literal(item.value) for item in assignments if last_name(item.targets[0]) == node.id]
        elif isinstance(node, ast.Attribute):
            values = [flag.default for flag in self.flags if flag.dest == node.attr.lower()]
        else:
            values = [literal(node)]
        return next((value for value in values if isinstance(value, str)), None)


def last_name(node: ast.AST | None) -> str:
    """Return `c` for the expression `c` or `a.b.c`, and nothing for any other."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def argument(call: ast.Call, position: int, *names: str) -> ast.expr | None:
    """Find a call's argument, whether it is passed by position or by name."""
    named = next((keyword.value for keyword in call.keywords if keyword.arg in names), None)
    return named or (call.args[position] if position < len(call.args) else None)


def literal(node: ast.expr | None) -> Any:
    """Return an expression's value if it is a literal, else None."""
    try:
        return None if node is None else ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def read_project(script: Path, folder: Path) -> Project:
    """Read a script, and the modules in the code folder `folder` that it imports."""
    root, start = Path(os.path.abspath(folder)), Path(os.path.abspath(script))
    if start.suffix != ".py":
        raise UsageError(f"--from reads a Python script, and {script} does not end in .py.")
    if not start.is_relative_to(root):
        raise UsageError(f"{script} is not in {folder}. FOLDER is the code folder, which holds the script.")
    project = Project(start.relative_to(root).as_posix(), root)
    paths = [start]
    for path in paths:
        name = path.relative_to(root).as_posix()
        try:
            module = _parse(script if path == start else path)
        except UsageError as error:
            if path == start:
                raise
            project.problems.append(Finding(name, 1, "unread", f"This module was not read. {error}"))
            continue
        if path != start:
            ifs = (node for node in module.body if isinstance(node, ast.If))
            guards = [node for node in ifs if ast.unparse(node.test) == "__name__ == '__main__'"]
            module.body = [node for node in module.body if node not in guards]
        project.modules[name] = module
        for found in (file for base in (start.parent, root) for file in _imported_files(module, path, base)):
            if found not in paths and found.is_relative_to(root) and os.path.isfile(found):
                paths.append(found)
    calls = sorted(project.calls("add_argument"), key=lambda at: (at[0] != project.script, at[1].lineno))
    flags = [*filter(None, (_flag(file, call) for file, call in calls)), *_config_flags(project)]
    for file, call in project.calls("HfArgumentParser", "TrlParser"):
        flags += [Flag(spelling, file, call.lineno) for spelling in _TRAINER_FLAGS]
    project.flags = list({flag.spelling: flag for flag in reversed(flags)}.values())[::-1]
    return project


def _parse(path: Path) -> ast.Module:
    try:
        if path.stat().st_size > _LONGEST_SCRIPT:
            raise UsageError(f"{path} is over the limit of {format_size(_LONGEST_SCRIPT)} for a script.")
        with tokenize.open(path) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.read())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError) as error:
        if isinstance(error, UnicodeDecodeError) or "encoding" in error.msg:
            raise UsageError(f"Cannot decode {path} ({error}). Please save this file as UTF-8.") from None
        raise UsageError(f"{path}:{error.lineno}: this is not valid Python 3 ({error.msg}).") from None
    except (RecursionError, MemoryError):
        raise UsageError(f"{path} is nested too deeply to read.") from None


def _flag(file: str, call: ast.Call) -> Flag | None:
    spellings = [text for text in map(literal, call.args) if isinstance(text, str) and text.strip("-")]
    if not spellings:
        return None
    spelling = next((text for text in spellings if text.startswith("--")), spellings[0])
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    choices, nargs = literal(given.get("choices")), literal(given.get("nargs"))
    is_positional = not spelling.startswith("-")
    return Flag(
        spelling,
        file,
        given["type"].lineno if "type" in given else call.lineno,
        type=ast.unparse(given["type"]) if "type" in given else "",
        action=str(literal(given.get("action")) or last_name(given.get("action"))),
        default=literal(given.get("default")),
        help=" ".join(str(literal(given.get("help")) or "").split()),
        choices=tuple(choices) if isinstance(choices, list | tuple) else (),
        nargs=nargs,
        required=nargs not in ("?", "*") if is_positional else bool(literal(given.get("required"))),
    )


def _config_flags(project: Project) -> Iterator[Flag]:
    """Yield a flag for each single value at the top of Hydra's configuration, or of a model zoo script's."""
    paths = list(project.named_files()) if project.makes_flags() else []
    for _, main in project.calls("main") if project.uses("hydra") else ():
        folder, stem = literal(argument(main, 0, "config_path")), literal(argument(main, 1, "config_name"))
        start = (project.folder / project.script).parent
        paths += [start / str(folder or "") / f"{stem}{suffix}" for suffix in ("", ".yaml")]
    path = next((path for path in paths if path.suffix in (".yaml", ".yml") and os.path.isfile(path)), None)
    if path is None:
        return
    name = Path(os.path.relpath(path, project.folder)).as_posix()
    try:
        document = next(iter(yaml.compose_all(read_text(path), yaml.SafeLoader)), None)
        pairs = document.value if isinstance(document, yaml.MappingNode) else []
        scalars = [(key, node) for key, node in pairs if isinstance(node, yaml.ScalarNode)]
        for key, node in scalars:
            require_decoded(key.value + node.value, f"{name}:{key.start_mark.line + 1}")
        values = [(key, yaml.constructor.SafeConstructor().construct_object(node)) for key, node in scalars]
    except (yaml.YAMLError, UsageError, ValueError) as error:
        cause = error if isinstance(error, UsageError) else "It is not valid YAML."
        project.problems.append(Finding(name, 1, "unread", f"This file's flags were not read. {cause}"))
        return
    for key, value in values:
        kind = "" if value is None else "ast.literal_eval" if type(value) is bool else type(value).__name__
        yield Flag(f"--{key.value}", name, key.start_mark.line + 1, kind, default=value)


def _imported_files(module: ast.Module, path: Path, code: Path) -> Iterator[Path]:
    """Yield the files, existing or not, that the imports of the module at `path` could mean."""
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(code, alias.name)
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[min(node.level, len(path.parents)) - 1] if node.level else code
            for alias in node.names:
                yield from _module_files(start, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        yield folder / f"{part}.py"
        folder /= part
        yield folder / "__init__.py"

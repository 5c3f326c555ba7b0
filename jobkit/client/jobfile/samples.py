"""The small datasets behind `sample://NAME`, which are made on the user's machine."""

from __future__ import annotations

import ast
import datetime
import importlib.util
import json
import random
import re
import string
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jobkit.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from PIL import ImageDraw

_TILE_SIDE = 64
_TILE_HELD_OUT_LEFTS = (128, 448)  # two strips of each photograph, which no training tile touches
_WIDTH, _HEIGHT = 128, 96  # of a picture of text
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_SPELLINGS = (
    "{day} {name} {year}",
    "{name} {day}, {year}",
    "{day}.{month}.{year}",
    "{year}年{month}月{day}日",
)
_PARAGRAPHS_IN_A_DOCUMENT = 4
_SCANPY_WHEEL = "scanpy==1.11.5"
_SCANPY_FILE = "datasets/10x_pbmc68k_reduced.h5ad"


class Sample(NamedTuple):
    """How to make one dataset. A bucket keeps it under its version, so raise that when the files change."""

    write: Callable[[Path], None]
    version: int = 1
    needs: tuple[str, ...] = ()  # the modules that `write` imports, beyond jobkit's own dependencies


def load_sample(name: str) -> Sample:
    """Return the sample of this name, or refuse the name."""
    if name not in SAMPLES:
        raise UsageError(
            f"there is no sample '{name}'.{did_you_mean(name, SAMPLES)} The samples are: {', '.join(SAMPLES)}."
        )
    return SAMPLES[name]


def _write_digits(folder: Path) -> None:
    """Write 1,797 handwritten digits of 8x8 pixels, as class folders under train/ and val/.

    They are from the UCI repository (Alpaydin and Kaynak, CC BY 4.0), as scikit-learn ships them.
    """
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("val" if index % 5 == 0 else "train") / str(label) / f"{index:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(path)


def _write_photo_tiles(folder: Path) -> None:
    """Write tiles of 64x64 pixels from two photographs, under train/ and val/.

    scikit-learn ships the photographs, which are by danielbuechele and vultilion on Flickr (CC BY 2.0).
    """
    from PIL import Image
    from sklearn.datasets import load_sample_image

    for part in ("train", "val"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name in ("china", "flower"):
        photograph = Image.fromarray(load_sample_image(f"{name}.jpg"))
        for left in range(0, photograph.width - _TILE_SIDE + 1, 16):
            distance = min(abs(left - strip) for strip in _TILE_HELD_OUT_LEFTS)
            if 0 < distance < _TILE_SIDE:
                continue
            for top in range(0, photograph.height - _TILE_SIDE + 1, 16):
                tile = photograph.crop((left, top, left + _TILE_SIDE, top + _TILE_SIDE))
                tile.save(folder / ("train" if distance else "val") / f"{name}-{left:03d}-{top:03d}.png")


def _write_text_lines(folder: Path) -> None:
    """Generate 1,000 pictures of random letters among shapes, with ICDAR's label files."""
    from PIL import Image, ImageDraw

    chance = random.Random(0)
    for index in range(1000):
        dark = chance.random() < 0.5
        picture = Image.new("RGB", (_WIDTH, _HEIGHT), _colour(chance, dark))
        pen = ImageDraw.Draw(picture)
        _draw_shapes(pen, chance, dark)
        labels = _draw_lines(pen, chance, dark)
        part = folder / ("val" if index % 8 == 0 else "train")
        part.mkdir(parents=True, exist_ok=True)
        picture.save(part / f"img_{index:04d}.png")
        (part / f"gt_img_{index:04d}.txt").write_text("".join(labels), "utf-8", newline="\n")


def _draw_shapes(pen: ImageDraw.ImageDraw, chance: random.Random, dark: bool) -> None:
    """Patches in the background's tones, and outlines in the text's, so that contrast alone finds no text."""
    for _ in range(3):
        pen.rectangle(_area(chance), fill=_colour(chance, dark))
    for shape in (pen.ellipse, pen.rectangle):
        shape(_area(chance), outline=_colour(chance, not dark), width=chance.randint(1, 2))


def _draw_lines(pen: ImageDraw.ImageDraw, chance: random.Random, dark: bool) -> list[str]:
    from PIL import ImageFont

    labels: list[str] = []
    top = chance.randint(2, 40)
    while True:
        font = ImageFont.load_default(chance.randint(16, 30))
        text = "".join(chance.choices(string.ascii_letters + string.digits, k=chance.randint(5, 10)))
        while font.getlength(text) > _WIDTH - 6:
            text = text[:-1]
        x0, y0, x1, y1 = map(int, font.getbbox(text))
        if top + y1 - y0 > _HEIGHT - 2:
            return labels
        left = chance.randint(0, _WIDTH - (x1 - x0))
        pen.text((left - x0, top - y0), text, fill=_colour(chance, not dark), font=font)
        labels.append(f"{left},{top},{left + x1 - x0},{top + y1 - y0},{text}\n")
        top += y1 - y0 + chance.randint(8, 40)


def _area(chance: random.Random) -> tuple[int, int, int, int]:
    left, top = chance.randint(-20, _WIDTH - 20), chance.randint(-20, _HEIGHT - 20)
    return left, top, left + chance.randint(20, 80), top + chance.randint(20, 60)


def _colour(chance: random.Random, dark: bool) -> tuple[int, int, int]:
    red, green, blue = (chance.randint(0, 100) + (0 if dark else 155) for _ in range(3))
    return red, green, blue


def _write_dates(folder: Path) -> None:
    """Generate 4,000 written dates, each with its ISO form, which a tiny model can learn exactly."""
    chance, lines = random.Random(0), []
    for offset in chance.sample(range(36_500), 4000):
        date = datetime.date(1950, 1, 1) + datetime.timedelta(offset)
        parts = {"day": date.day, "month": date.month, "name": _MONTHS[date.month - 1], "year": date.year}
        lines.append(f"{chance.choice(_SPELLINGS).format(**parts)}\t{date.isoformat()}\n")
    (folder / "train.tsv").write_text("".join(lines[200:]), "utf-8", newline="\n")
    (folder / "val.tsv").write_text("".join(lines[:200]), "utf-8", newline="\n")


def _write_python_docs(folder: Path) -> None:
    """Write the Python language reference (Python Software Foundation) as train.jsonl and val.jsonl."""
    from pydoc_data.topics import topics

    parts = (part for name in sorted(topics) for part in re.split(r"\n\s*\n", topics[name]))
    # Topics quote each other at length, and a repeated paragraph would be both trained on and held out.
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for part in parts if _is_prose(part)))
    lines = [
        json.dumps({"text": "\n".join(paragraphs[start : start + _PARAGRAPHS_IN_A_DOCUMENT])}) + "\n"
        for start in range(0, len(paragraphs), _PARAGRAPHS_IN_A_DOCUMENT)
    ]
    (folder / "val.jsonl").write_text("".join(lines[::10]), "utf-8", newline="\n")
    del lines[::10]
    (folder / "train.jsonl").write_text("".join(lines), "utf-8", newline="\n")


def _is_prose(part: str) -> bool:
    """Not a table or a heading's underline."""
    return bool(part.strip()) and not re.search(r"[-=*~]{4}", part)


def _write_docstrings(folder: Path) -> None:
    """Write 112 docstrings of the standard library (Python Software Foundation) with their summary lines."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(0).shuffle(modules)
    # One module's docstrings resemble each other, so no module is on both sides.
    for name, files, count in (("train", modules[::2], 80), ("val", modules[1::2], 32)):
        bodies = {summary: body for file in files for summary, body in _docstrings(file)}
        chosen = random.Random(0).sample(sorted(bodies), min(count, len(bodies)))
        lines = (json.dumps({"source": bodies[summary], "target": summary}) + "\n" for summary in chosen)
        (folder / f"{name}.jsonl").write_text("".join(lines), "utf-8", newline="\n")


def _docstrings(file: Path) -> Iterator[tuple[str, str]]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            summary, _, rest = (ast.get_docstring(node) or "").partition("\n\n")
            words = rest.split()
            is_sentence = summary.endswith(".") and "\n" not in summary and 4 <= len(summary.split()) <= 10
            if is_sentence and 12 <= len(words) <= 32 and ">>>" not in rest:
                yield summary, " ".join(words)


def _write_pbmc(folder: Path) -> None:
    """Write 700 blood cells and 765 genes, which scanpy's authors cut from 10x Genomics' PBMC 68k."""
    (folder / "pbmc68k_reduced.h5ad").write_bytes(_from_installed_scanpy() or _from_wheel())


def _from_installed_scanpy() -> bytes:
    spec = importlib.util.find_spec("scanpy")
    file = Path(spec.origin).parent / _SCANPY_FILE if spec and spec.origin else None
    return file.read_bytes() if file and file.is_file() else b""


def _from_wheel() -> bytes:
    """The wheel is 2 MB, whereas installing it would bring pandas, numba and much more. None of it is run."""
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input"]
    with tempfile.TemporaryDirectory() as scratch:
        command = [*pip, "download", "--no-deps", "--only-binary=:all:", "--dest", scratch, _SCANPY_WHEEL]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise UsageError(
                f"sample://pbmc comes from the scanpy package, which pip could not fetch ({reason}). "
                f"Install {_SCANPY_WHEEL}, or give your own file with --input data=FILE.h5ad."
            )
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            return wheel.read(f"scanpy/{_SCANPY_FILE}")


SAMPLES = {
    "dates": Sample(_write_dates),
    "digits": Sample(_write_digits, needs=("sklearn", "PIL")),
    "docstrings": Sample(_write_docstrings),
    "pbmc": Sample(_write_pbmc),
    "photo-tiles": Sample(_write_photo_tiles, needs=("sklearn", "PIL")),
    "python-docs": Sample(_write_python_docs),
    "text-lines": Sample(_write_text_lines, needs=("PIL",)),
}

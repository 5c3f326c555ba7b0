"""`--extract`: finds the archives of a source, and unpacks them into a destination.

The destination gets nothing from an archive until all of it has been read.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import re
from typing import Container, Iterator, Mapping, NamedTuple, Sequence
from urllib.parse import quote, unquote

from jobkit.errors import StagingError, UsageError
from jobkit.model.resolved_job import Input
from jobkit.staging.archives import formats, parts
from jobkit.staging.archives.streams import Packed, Part
from jobkit.staging.archives.tree import Tree, is_same_content
from jobkit.staging.archives.unpacking import Findings, Unpacked, Unpacker, inspect, local_part
from jobkit.staging.cache.space import DiskSpace
from jobkit.staging.destination import Destination
from jobkit.staging.disk_names import EXAMPLES, describe_renamed
from jobkit.staging.ledger import ARCHIVE
from jobkit.staging.listing import Listing, Row, Rows
from jobkit.staging.options import SyncOptions, short_digest
from jobkit.storage.api import Storage
from jobkit.storage.disk import remove_tree
from jobkit.storage.location import parse
from jobkit.storage.progress import Meter
from jobkit.storage.relay import Relay
from jobkit.storage.store import ObjectInfo
from jobkit.units import count

RULES = 2  # raise this when an archive would unpack differently, so that what older rules gave is not reused
INSPECTED = 16  # archives of one source, before a job is queued
SMALL, SMALL_AT_ONCE = 256 << 10, 256  # such files are fetched in parallel, since requests take the time

_ABOUT_THE_DATA = re.compile(
    r"(.*/)?(readme|licen[sc]e|copying|notice)(\.(txt|md|rst|html|pdf))?", re.IGNORECASE
)


class Archive(NamedTuple):
    """A file of a source that is to be unpacked, or several that are the parts of one archive."""

    path: str
    size: int
    tag: str  # the version under which the ledger records its members
    parts: Sequence[Row]


class Sorted(NamedTuple):
    """The files of a listing, by what happens to them."""

    archives: list[Archive]
    loose: Rows
    of_other_shares: list[Archive]


def sort_out(listing: Listing) -> Sorted:
    """Tell the archives of a finished listing from the files that are copied. Raise if a part is missing."""
    rows = {
        row[0]: row
        for row in itertools.chain(listing.rows, listing.other_shares)
        if _is_candidate(listing, row)
    }
    if listing.name and len(rows) == 1 and not parts.whole_of(listing.name):
        found = [(path, [path]) for path in rows]  # a file that is named by itself is judged by its content
    else:
        sizes = ((path, size) for path, size, _ in rows.values())
        found = parts.find_archives(
            sizes, _address(listing, ""), lambda path: _at_source(listing, path, [rows[path]]).head()
        )
        found = found or ([(path, [path]) for path in rows] if listing.name else [])
    if found and listing.pack is not None:
        raise UsageError(
            f"{listing.source} is a pack, and archives inside a pack, such as {found[0][0]!r}, "
            "cannot be extracted. Pack the extracted files instead."
        )
    packed = {piece for _, pieces in found for piece in pieces}
    result = Sorted([], Rows(row for row in listing.rows if row[0] not in packed), [])
    options, others = listing.options, {row[0] for row in listing.other_shares if row[0] in packed}
    node, nodes = (listing.name is None and options.split) or (0, 1)
    turns = itertools.cycle(range(nodes))  # the parts of one archive must all go to one node
    for path, pieces in found:
        own = [rows[piece] for piece in pieces]
        tag = "archive:" + short_digest(RULES, options.nested, options.encoding, own)
        is_ours = next(turns) == node if len(own) > 1 else pieces[0] not in others
        archive = Archive(path, sum(row[1] for row in own), tag, own)
        (result.archives if is_ours else result.of_other_shares).append(archive)
    if not (result.archives or result.loose.files):
        raise UsageError(
            f"{listing.source} has too few archives to give each of {nodes} nodes one. "
            "Name one archive instead of the folder, and its members are shared out."
        )
    return result


def check_archives(storage: Storage, source: str, item: Input, *, is_uploaded: bool) -> None:
    """Raise for what extracting a job's input would refuse, as far as names, first bytes and directories show it.

    With `is_uploaded`, the nodes will get a copy of `source`, and nothing that lies beside it.
    """
    if not item.extract:
        return
    options = SyncOptions(extract=True, encoding=item.encoding, include=item.include, exclude=item.exclude)
    # So that a glance does not ask for a whole archive.
    in_pieces = storage.through(Relay(storage.read_extent))
    with Listing(in_pieces, source, options, Meter(source)) as listing:
        listing.finish()
        for archive in _doomed_first(sort_out(listing).archives)[:INSPECTED]:
            if is_uploaded and listing.name and len(archive.parts) > 1:
                raise UsageError(
                    f"{source} is one of {len(archive.parts)} parts. Name the folder that holds them."
                )
            inspect(_at_source(listing, archive.path, archive.parts), options.encoding)


class Extracted(NamedTuple):
    """An archive's content in scratch space, which `publish` moves into the destination."""

    archive: Archive
    content: Unpacked
    prefix: str  # where it belongs in the destination

    @property
    def files(self) -> set[str]:
        return {self.prefix + name for name in self.content.tree.files}

    @property
    def folders(self) -> set[str]:
        return {(self.prefix + name).rstrip("/") for name in self.content.tree.folders}


def extract(
    listing: Listing, archives: list[Archive], dest: Destination, space: DiskSpace
) -> Iterator[Extracted]:
    """Unpack one archive after the other. Each must be published before the next is asked for."""
    options = listing.options
    if not listing.name:  # a folder's patterns pick whole archives
        options = SyncOptions(extract=True, encoding=options.encoding, nested=options.nested)
    unpacker = Unpacker(dest.empty_scratch("trees"), options, space, listing.meter, listing.names)
    for archive, packed in _opened(listing, _doomed_first(archives), dest, space):
        listing.meter.begin("extracting", 0, archive.size)
        content = unpacker.unpack(packed)
        if listing.name and not content.tree.files:
            raise UsageError(f"{packed.source} gives no files ({options.describe()}).")
        prefix = archive.path[: archive.path.rfind("/") + 1]
        if options.nested and content.is_flat and not listing.name:  # or classes, or train and val, would mix
            prefix = formats.stem(archive.path) + "/"
        tree, names = content.tree, listing.names
        # A member may also clash with a loose file, or with one of another archive.
        if names and any(names.refit(prefix + n) != prefix + n for n in sorted(tree.folders | tree.files)):
            tree = Tree(dest.scratch("fitted"), packed.source, space, names)
            tree.adopt(content.tree, prefix)
            prefix = ""
        tree.make_links()
        content.findings.tagged, content.findings.tagged_examples = len(tree.tagged), tree.tagged[:EXAMPLES]
        yield Extracted(archive, content._replace(tree=tree), prefix)


def publish(
    extracted: Extracted, dest: Destination, loose: Container[str], taken: Container[str]
) -> tuple[dict[str, int], str]:
    """Move the content in, and return the files' sizes and the archive's entry in the ledger.

    The source's `loose` files win over members. `taken` are the members of its other archives.
    """
    archive, (tree, findings, _), prefix = extracted
    paths = []
    for name in sorted(tree.files):
        path = prefix + name
        if path in loose:
            findings.overridden += 1
            os.unlink(tree.root + name)
            continue
        may_differ = path not in taken or _ABOUT_THE_DATA.fullmatch(path)
        if not (may_differ or is_same_content(tree.root + name, dest.root + path)):
            raise StagingError(
                f"{archive.path} and another archive both hold {path!r}, with different content, so one would be "
                "lost. Extract each by itself, or pass --nested to give a folder to each archive that has none."
            )
        paths.append(path)
    dest.ledger.intend(path for path in paths if dest.status(path) is None)
    dest.make_folders(prefix[: slash.start()] for slash in re.finditer("/", prefix))
    dest.adopt_tree(tree.root, prefix)
    sizes = {path: dest.record(path, archive.tag).st_size for path in paths}
    entry = f"{len(tree.files)} {quote(json.dumps(dataclasses.asdict(findings)))} 0 {archive.tag}"
    folders = [(f"{prefix}{folder}/", f"0 0 0 {archive.tag}") for folder in tree.folders if folder]
    dest.ledger.record_all([*folders, (ARCHIVE + archive.tag, entry)])
    return sizes, entry


def report(listing: Listing, entries: Mapping[str, str]) -> None:
    """Say what was found in the archives, from their ledger entries, so that a cached dataset says it too."""
    found = {
        path: Findings(**json.loads(unquote(entry.split()[1]))) for path, entry in sorted(entries.items())
    }
    source, say = listing.source, listing.meter.notice
    whole = [path for path, one in found.items() if one.is_left_whole]
    if whole:
        others = f", like {count(len(whole) - 1, 'other file')} there" if whole[1:] else ""
        say(f"{_address(listing, whole[0])} is no dataset archive, so it is left whole{others}.")
    if not found:
        say(f"{source} holds no archive, so nothing was unpacked.")
    inner = [one.inner_example for one in found.values() if one.inner_archives]
    if inner:
        say(
            f"{source} holds {count(sum(one.inner_archives for one in found.values()), 'inner archive')}, such as "
            f"{inner[0]!r}. Inner archives remain packed unless you pass --nested, or set `nested: true` in a job."
        )
    chinese = [one.gb2312_example for one in found.values() if one.gb2312_example]
    if chinese:
        say(
            f"Names in {source} are not UTF-8, and were read as GB2312, such as {chinese[0]!r}. "
            "If that is wrong, pass --encoding, or set `encoding` in a job."
        )
    tagged = [pair for one in found.values() for pair in one.tagged_examples]
    if tagged:
        say(describe_renamed(source, tagged, sum(one.tagged for one in found.values())))
    for number, what in (
        (sum(one.litter for one in found.values()), "that macOS added (.DS_Store, ._*)"),
        (sum(one.devices for one in found.values()), "with no content (devices, pipes)"),
        (sum(one.overridden for one in found.values()), "that the folder also holds unpacked"),
    ):
        if number:
            say(f"Left out {count(number, 'file')} {what} when unpacking {source}.")


def _is_candidate(listing: Listing, row: Row) -> bool:
    return bool(listing.name) or formats.has_archive_name(row[0]) or parts.may_be_part(row[0])


def _doomed_first(archives: list[Archive]) -> list[Archive]:
    """Put first what will probably be refused, so that the refusal does not come after hours of other work."""
    return sorted(archives, key=lambda archive: not formats.has_foreign_name(archive.path))


def _opened(
    listing: Listing, archives: list[Archive], dest: Destination, space: DiskSpace
) -> Iterator[tuple[Archive, Packed]]:
    """Give access to each archive. A tar is streamed, and a zip is fetched because its directory is at the end."""
    is_local = parse(listing.base).is_local
    for start in range(0, len(archives), SMALL_AT_ONCE):
        batch = archives[start : start + SMALL_AT_ONCE]
        small = Rows(row for archive in batch if archive.size <= SMALL for row in archive.parts)
        if small.files and not is_local:
            listing.fetch_group(small, dest.scratch("small"), space)
        for archive in batch:
            packed, copies = _at_source(listing, archive.path, archive.parts), []
            if is_local:
                pass
            elif archive.size <= SMALL:
                copies = [os.path.join(dest.scratch("small"), row[0]) for row in archive.parts]
            elif listing.options.verify or _is_zip(packed):
                copies = _fetch(listing, archive, dest, space)
            fetched = [local_part(part.name, copy) for part, copy in zip(packed.parts, copies)]
            try:
                yield archive, packed._replace(parts=fetched or packed.parts)
            finally:
                for copy in copies:
                    remove_tree(copy)


def _is_zip(packed: Packed) -> bool:
    return packed.name.lower().endswith(".zip") or packed.head().startswith(formats.ZIP_MAGIC)


def _fetch(listing: Listing, archive: Archive, dest: Destination, space: DiskSpace) -> list[str]:
    work, copies = dest.scratch("parts"), []
    space.require(
        max(archive.size - dest.resumable_bytes(), 0), len(archive.parts), _address(listing, archive.path)
    )
    listing.meter.begin("copying", len(archive.parts), archive.size)
    for row in archive.parts:
        copies.append(os.path.join(work, short_digest(listing.url_of(row[0]), row[2])))
        if not os.path.exists(copies[-1]):  # a kill during the last extraction leaves it
            listing.fetch(row, copies[-1], work, listing.meter.add)
    return copies


def _at_source(listing: Listing, path: str, rows: Sequence[Row]) -> Packed:
    def part(row: Row) -> Part:
        opener = functools.partial(listing.storage.open, listing.url_of(row[0]), ObjectInfo(*row, 0))
        return Part(row[0].rpartition("/")[2], row[1], opener)

    return Packed(_address(listing, path), path.rpartition("/")[2], [part(row) for row in rows])


def _address(listing: Listing, path: str) -> str:
    return parse(listing.url_of(path)).address

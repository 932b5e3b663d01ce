"""Finds records, and turns their lines into entries and back."""

import json
import os
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from ipuverify._errors import UsageError
from ipuverify._record.entries import FORMAT, Digest, End, Entry, Start

RECORD = "run.jsonl"
LONGEST_LINE = 2**24
# A digest takes about 100 bytes a row. One that is longer than this is not looked for.
_LONGEST_END = 2**20
_KINDS = {kind.__struct_config__.tag: kind for kind in typing.get_args(Entry)}


class _Newer(ValueError):
    """The record is sound, but this version cannot read it."""


class _Heading(msgspec.Struct):
    type: str
    format: int = FORMAT


def find_records(paths: Iterable[Path]) -> list[Path]:
    """Each path is a record, a run's folder, or a folder with runs somewhere below it."""
    records = []
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}: no such folder")
        own = path if path.is_file() else path / RECORD
        found = [own] if own.exists() else sorted(path.rglob(RECORD))
        if not found:
            raise UsageError(f"{path} holds no {RECORD}, so it is not a run's folder")
        records += found
    return records


def read_entries(path: Path) -> Iterator[Entry]:
    """A last line that a killed run left half written is passed over."""
    started = ended = False
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), b""), 1):
                if not line.strip():
                    continue
                try:
                    entry = decode(line)
                    if ended or started == isinstance(entry, Start):
                        raise ValueError("a record has one start, first, and one end, last")
                except _Newer as error:
                    raise UsageError(f"{path}, line {number}: {error}") from None
                except ValueError as error:
                    cut_short = not line.endswith(b"\n") and len(line) < LONGEST_LINE
                    if cut_short and started and not ended:
                        return
                    raise UsageError(f"{path}, line {number}: damaged record: {error}") from None
                started, ended = True, isinstance(entry, End)
                if entry is not None:
                    yield entry
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not started:
        raise UsageError(f"{path}, line 1: damaged record: it is empty")


def read_digest(path: Path) -> Digest | None:
    """The digest in a record's last line, unless what comes before it has changed in size."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _LONGEST_END))
        line = file.read().removesuffix(b"\n").rpartition(b"\n")[2]
    try:
        end = decode(line)
    except ValueError:
        return None
    if isinstance(end, End) and end.totals and end.totals.bytes + len(line) + 1 == size:
        return end.totals
    return None


def decode(line: bytes) -> Entry | None:
    """None for a type of entry that a later version added. Raises ValueError for a bad line."""
    if len(line) >= LONGEST_LINE:
        raise ValueError(f"the line is longer than {LONGEST_LINE >> 20} MB")
    try:
        plain = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("the line is not JSON") from None
    try:
        heading = msgspec.convert(plain, _Heading)
        if heading.format > FORMAT:
            raise _Newer(
                f"the record has format {heading.format}, and this ipuverify reads up to "
                f"{FORMAT}; upgrade it"
            )
        return msgspec.convert(plain, _KINDS[heading.type]) if heading.type in _KINDS else None
    except msgspec.ValidationError as error:
        raise ValueError(str(error)[:200]) from None


def encode(entry: Entry) -> bytes:
    """One line, without its end. The standard library escapes what UTF-8 cannot hold."""
    # JSON has no NaN or infinity.
    plain = json.loads(json.dumps(msgspec.to_builtins(entry)), parse_constant=lambda name: None)
    return json.dumps(plain, separators=(",", ":")).encode()

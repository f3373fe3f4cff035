"""A log file as JSON records, decoded only as far as the caller needs, with its damage noted."""

import gzip
import os
import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import msgspec

from ctxlab.audit.exchange import Ledger

MAX_LINE = 64 * 2**20  # Twice the largest request that the API accepts.
LONG_LINE = 3_000
_ARRAY = re.compile(rb"\s*\[\s*\{")
_ROTATED = re.compile(r"(?:(?<=json)|(?<=jsonl)|(?<=\.log))[.-][\d_-]+$")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")

type _File = BinaryIO | gzip.GzipFile


class Skipped(NamedTuple):
    file: str
    line: int  # Zero for the whole file.
    why: str


class NotALog(ValueError):
    """The path holds nothing that can be audited."""


class _Typed(msgspec.Struct):
    type: object = None


@dataclass
class Lines:
    """The lines of a file that begin within a range of bytes. Reading counts them and notes the damaged."""

    path: Path
    start: int = 0
    end: int = sys.maxsize
    count: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    # The session and time of each compaction by its id, since the call that made it may not be logged.
    compactions: dict[str, tuple[str, float | None]] = field(default_factory=dict)
    ledgers: list[Ledger] = field(default_factory=list)
    parents: dict[str, str] = field(default_factory=dict)  # Of each span, by their `Exchange.mark`.

    @cached_property
    def name(self) -> str:
        """The session of a log that names none. Rotation, as to calls.jsonl.1, does not change it."""
        return Path(_ROTATED.sub("", self.path.name.removesuffix(".gz"))).stem

    def skip(self, why: str, line: int = 0) -> None:
        self.skipped.append(Skipped(str(self.path), line or self.count, why))

    def records[R](self, shape: type[R], shorten: Callable[[bytes], bytes] = bytes) -> Iterator[R]:
        """`shorten` is given each long line, and returns what to decode in its place."""
        decode = msgspec.json.Decoder(shape).decode
        for line in self:
            try:
                yield decode(line if len(line) < LONG_LINE else shorten(line))
            except (ValueError, RecursionError):
                if (record := self.second_try(line, shape)) is not None:
                    yield record

    def record[R](self, line: bytes, decoder: msgspec.json.Decoder[R]) -> R | None:
        try:
            return decoder.decode(line)
        except (ValueError, RecursionError):
            return self.second_try(line, cast("type[R]", decoder.type))

    def __iter__(self) -> Iterator[bytes]:
        """Each line or, in a file of indented JSON or of one array, each object."""
        zipped = self.path.suffix.lower() == ".gz"
        with gzip.open(self.path) if zipped else self.path.open("rb", buffering=2**18) as file:
            try:
                head = b"" if self.start else file.read(256).removeprefix(BOM_UTF8)
                file.seek(0)
                if _ARRAY.match(head) and (items := _array(file)):
                    for self.count, item in enumerate(items, start=1):
                        yield bytes(item)
                    return
                indented = head.partition(b"\n")[0].strip() == b"{"
                if not (zipped or indented or self.start) and _size(file) < min(self.end, MAX_LINE):
                    for self.count, line in enumerate(file, start=1):  # No line needs measuring.
                        yield line
                    return
                position = self.start and file.seek(self.start - 1) + _rest_of_line(file)
                end, readline = self.end, file.readline
                while position < end and (line := readline(MAX_LINE)):
                    position += len(line)
                    self.count += 1
                    if indented and line.strip():
                        line = self._rest_of_object(file, line)
                    if len(line) < MAX_LINE:
                        yield line
                        continue
                    self.skip(f"longer than {MAX_LINE >> 20} MB")
                    if indented or self.count == 1:  # It is no log, and may have no line break at all.
                        return
                    position += 0 if line.endswith(b"\n") else _rest_of_line(file)
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self.skip("the gzip data is damaged or cut short after this line")

    def _rest_of_object(self, file: _File, opening: bytes) -> bytes:
        whole = bytearray(opening)
        while len(whole) < MAX_LINE and (line := file.readline(MAX_LINE)):
            whole += line
            self.count += 1
            if line.startswith(b"}"):
                break
        return bytes(whole)

    def second_try[R](self, line: bytes, shape: type[R]) -> R | None:
        # JavaScript writes half a surrogate pair when it cuts a string inside an emoji. msgspec refuses that.
        line = _SURROGATE.sub(rb"\\ufffd", line.removeprefix(BOM_UTF8))
        try:
            kind = msgspec.json.decode(line, type=_Typed).type
        except (ValueError, RecursionError):
            if line.strip():
                self.skip("not one whole JSON object")
            return None
        try:
            return msgspec.json.decode(line, type=shape, strict=False)
        except ValueError as error:
            # A type of record that is new to us may use a familiar field in its own way.
            if kind in (None, "user", "assistant", "result", "cost-state"):
                self.skip(str(error))
            return None


def _array(file: _File) -> list[msgspec.Raw]:
    """The items of a file that is one JSON array. If it is not, none, and the file is back at its start."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(file.read(MAX_LINE).removeprefix(BOM_UTF8), type=list[msgspec.Raw])
    file.seek(0)
    return []


def _size(file: _File) -> int:
    return os.fstat(file.fileno()).st_size


def _rest_of_line(file: _File) -> int:
    """Move past the next line break without holding the line, and return the bytes passed."""
    passed = 0
    while part := file.readline(2**16):
        passed += len(part)
        if part.endswith(b"\n"):
            break
    return passed

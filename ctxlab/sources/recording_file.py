"""One recording file: how it is read, and how it is written. docs/formats.md describes it."""

import gzip
import json
import os
import tempfile
import time
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from ctxlab.sources import parts

FORMAT = "ctxlab-recording"
FORMAT_VERSION = 1

type OnDamage = Callable[[Path, int, str], None]  # Given the file, the line's number and what is wrong.


class DamagedRecording(ValueError):
    """A recording file cannot be read. The message names the file and the line."""


class CallLine(msgspec.Struct):
    key: str
    repeat: int
    path: str
    betas: tuple[str, ...]
    host: str
    time: datetime
    request: int
    status: int
    response: dict[str, Any]
    destination: str = ""  # The first release wrote only the host.


@dataclass(frozen=True)
class Call:
    """One recorded exchange. `time` is when it was sent."""

    key: str
    repeat: int
    path: str
    betas: tuple[str, ...]
    host: str
    destination: str
    time: datetime
    status: int
    response: dict[str, Any]
    file: Path
    _parts: list[dict[str, Any]] = field(repr=False, compare=False)
    _request: int = field(repr=False, compare=False)

    @property
    def has_request(self) -> bool:
        """False only when damage was passed over: a request is made of parts on earlier lines."""
        return 0 <= self._request < len(self._parts)

    @property
    def request(self) -> dict[str, Any]:
        """Rebuilt when asked for, since a replay needs only the key."""
        body: dict[str, Any] = parts.unpack(self._parts, self._request)
        return body


class RecordingFile:
    """Reads one file, and on later reads only what has been added."""

    def __init__(self, path: Path, on_damage: OnDamage | None = None) -> None:
        self.path, self._on_damage = path, on_damage
        self._offset = self._line = 0
        self._size: int | None = None
        self._has_header = self._is_damaged = False
        self._parts: list[dict[str, Any]] = []

    def new_calls(self) -> Iterator[Call]:
        if (size := self.path.stat().st_size) == self._size:
            return
        self._size = size
        try:
            yield from self._read_on()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self._report(str(error))
        if not self._has_header:
            raise DamagedRecording(f"{self.path} is empty. Restore the file or move it away.")

    def _read_on(self) -> Iterator[Call]:
        with gzip.open(self.path) if self.path.suffix == ".gz" else self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                is_last = not line.endswith(b"\n")
                if is_last and line.isspace():  # The first release kept room for a reply as blanks.
                    return
                try:
                    if call := self._parse(line.decode("utf-8-sig")):
                        yield call
                except (ValueError, RecursionError) as error:
                    if is_last and self._has_header and not self._on_damage:
                        return self._warn_if_abandoned()
                    self._report(str(error))
                self._offset += len(line)
                self._line += 1

    def _warn_if_abandoned(self) -> None:
        time.sleep(0.05)  # Another kernel may be in the middle of writing the line.
        if self.path.stat().st_size == self._size:
            warnings.warn(f"{self.path}, line {self._line + 1} is unfinished and was left out.", stacklevel=2)

    def _report(self, reason: str) -> None:
        if not (self._on_damage and self._has_header):
            place = f"{self.path}, line {self._line + 1}"
            raise DamagedRecording(f"{place}: {reason}. Restore the file or move it away.") from None
        self._is_damaged = True  # The line may have been a part, so later parts have no sure number.
        self._on_damage(self.path, self._line + 1, reason)

    def _parse(self, line: str) -> Call | None:
        if not line or line.isspace():
            return None
        match json.loads(line):
            case {"format": name, "version": version} if name == FORMAT and not self._has_header:
                if version != FORMAT_VERSION:
                    raise ValueError(f"format version {version!r} needs a newer ctxlab")
                self._has_header = True
            case _ if not self._has_header:
                raise ValueError("not a ctxlab recording")
            case {"call": fields}:
                call = msgspec.structs.asdict(msgspec.convert(fields, CallLine))
                number = call.pop("request")
                if not (self._is_damaged or 0 <= number < len(self._parts)):
                    self._report("refers to a part that is missing")
                return Call(**call, file=self.path, _parts=self._parts, _request=number)
            case part if not self._is_damaged:
                parts.check(part, len(self._parts))
                self._parts.append(part)
        return None


class Writer:
    """Appends to a file that no other client writes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._packer, self._size = parts.Packer(), 0

    def append(self, request: dict[str, Any], call: CallLine) -> Path:
        """Write what is new of the request, then the call."""
        # An interrupt could leave the packer and the file disagreeing. The next call then starts a new file.
        path, self._path = self._open(), None
        lines: list[str] = []
        number = self._packer.pack(request, lines)
        lines.append(parts.compact({"call": msgspec.to_builtins(call) | {"request": number}}))
        try:
            with path.open("ab") as file:
                written = file.write("".join(line + "\n" for line in lines).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(path, self._size)
            raise
        self._path, self._size = path, self._size + written
        return path

    def _open(self) -> Path:
        """This client's file; a new one if someone has deleted or changed it, or a write went wrong."""
        with suppress(OSError):
            if self._path and self._path.stat().st_size == self._size:
                return self._path
        path = self._folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}.jsonl"
        write_privately(path, parts.compact({"format": FORMAT, "version": FORMAT_VERSION}) + "\n")
        self._path, self._packer, self._size = path, parts.Packer(), path.stat().st_size
        return path


def write_privately(path: Path, text: str) -> None:
    """Put a whole file in place at once, readable by its owner only."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    with os.fdopen(descriptor, "wb") as file:
        file.write(text.encode())
    Path(draft).replace(path)

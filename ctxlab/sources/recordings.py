"""A folder of recorded calls. Each client appends to a file of its own, and nothing is rewritten."""

import errno
import hashlib
import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from ctxlab.accounting.conversations import previous_message_id, unthreaded
from ctxlab.sources import parts
from ctxlab.sources.recording_file import Call, CallLine, OnDamage, RecordingFile, Writer
from ctxlab.sources.redaction import redacted

# These change how an answer travels or is filed, not what it says.
_NOT_IN_THE_KEY = ("stream", "metadata")
_SPARE_BYTES = 4_000_000  # More than the longest reply.
_claimed_by: dict[Path, int] = {}  # The thread or task behind each claim that this process holds.


@dataclass(frozen=True)
class Query:
    """All of a request that can affect its answer."""

    path: str
    betas: tuple[str, ...]
    body: dict[str, Any]

    @classmethod
    def of(cls, path: str, beta_header: str, sent: Mapping[str, Any]) -> Self:
        """The query in a request as it is sent, with no credential in it."""
        body = {name: value for name, value in sent.items() if name not in _NOT_IN_THE_KEY}
        if body.get("mcp_servers"):
            body["mcp_servers"] = [
                {name: value for name, value in server.items() if name != "authorization_token"}
                for server in body["mcp_servers"]
            ]
        return cls(path, tuple(sorted({beta.strip() for beta in beta_header.split(",")} - {""})), body)

    @cached_property
    def key(self) -> str:
        # Only the top level is sorted: the order of keys inside a tool or its input is part of the prompt.
        return _digest(parts.compact([self.path, self.betas, sorted(self.body.items())]))


def destination_of(base_url: str) -> str:
    """The host, any port, and a digest of any path, since a gateway's path can hold a secret."""
    url = urlsplit(base_url)
    server, path = url.netloc.rpartition("@")[2].lower(), url.path.rstrip("/")
    return f"{server}/{_digest(path)[:12]}" if path else server


def went_to(destination: str, stored_destination: str, stored_host: str) -> bool:
    """What the first release stored names only a host, and so stands for every port and path on it."""
    return stored_destination == destination if stored_destination else stored_host == host_of(destination)


def host_of(destination: str) -> str:
    return urlsplit(f"//{destination}").hostname or ""


class Recordings:
    """The calls in a folder and its subfolders, or in one file. A file may be gzipped.

    A damaged line raises `DamagedRecording`. With `on_damage(file, line_number, reason)` it is reported
    there instead, and the calls after it are still read, though perhaps without `has_request`.
    """

    def __init__(self, folder: Path | str, on_damage: OnDamage | None = None) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._on_damage = on_damage
        self._lock = threading.Lock()
        self._files: dict[Path, RecordingFile] = {}
        self._by_key: dict[tuple[str, int], list[Call]] = {}
        self._by_id: dict[str, list[Call]] = {}
        self._writer = Writer(self.folder)
        self._written: Counter[Path] = Counter()  # Calls in each file that this object wrote.
        self._forgotten: set[Path] = set()
        # For a server, which runs for days: of its own calls, remember only the latest, at least this many.
        self.own_calls_kept: int | None = None

    def calls(self) -> list[Call]:
        """Every call, oldest first."""
        with self._lock:
            self._refresh()
            return sorted((call for calls in self._by_key.values() for call in calls), key=lambda c: c.time)

    def find(self, key: str, repeat: int, destination: str | None = None, reread: bool = True) -> Call | None:
        """The recorded answer, from `destination` if given. A success beats an error; the newest wins.

        If none is known, and with `reread`, it looks for what other clients have added to the folder.
        """
        with self._lock:
            call = self._best(key, repeat, destination)
            if reread and (call is None or call.status != 200):
                self._refresh()
            return self._best(key, repeat, destination)

    def unthreaded(self, request: dict[str, Any]) -> dict[str, Any]:
        """A turn on a server-side thread, with what the server holds put back as far as it is recorded."""
        return unthreaded(request, self._earlier_on_thread(request))

    def _earlier_on_thread(self, request: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any]]:
        before = datetime.max.replace(tzinfo=UTC)  # A gateway may give many responses the same id.
        while previous := previous_message_id(request):
            calls = (call for call in reversed(self._by_id.get(previous, ())) if call.has_request)
            if not (call := next((call for call in calls if call.time < before), None)):
                return
            request, before = call.request, call.time
            yield request, call.response["content"]

    def add(
        self,
        query: Query,
        repeat: int,
        destination: str,
        sent: datetime,
        status: int,
        response: dict[str, Any],
        secrets: Sequence[str] = (),
    ) -> None:
        """Store a call, leaving out MCP servers' URLs, and the `secrets` wherever they occur in it."""
        request, response = redacted(query.body, response, secrets)
        host = host_of(destination)
        call = CallLine(
            query.key, repeat, query.path, query.betas, host, sent, -1, status, response, destination
        )
        with self._lock:
            try:
                path = self._writer.append(request, call)
            except OSError:  # The reply is paid for, and a new file may take it where this one would not.
                path = self._writer.append(request, call)
            self._read(path)
            self._written[path] += 1
            if self._written[path] == self.own_calls_kept:
                self._forget_all_but(path)

    def _forget_all_but(self, latest: Path) -> None:
        """Start a new file, and read none of this object's earlier ones again. They stay on the disk."""
        self._writer = Writer(self.folder)
        self._forgotten |= self._written.keys() - {latest}
        self._files = {path: file for path, file in self._files.items() if path not in self._forgotten}
        self._by_key = _not_from(self._forgotten, self._by_key)
        self._by_id = _not_from(self._forgotten, self._by_id)

    def require_room(self, request_bytes: int) -> None:
        """Raise `OSError` if the disk could not take a call, so that this shows before paying."""
        if shutil.disk_usage(self.folder).free < request_bytes + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, "The disk is nearly full", str(self.folder))

    @contextmanager
    def claim(self, name: str, caller: int) -> Iterator[bool]:
        """Whether `caller` now holds `name` against every other thread, task and process. It never waits."""
        import filelock  # Slow to load, and reading does not need it.

        path = self.folder / f".{_digest(name)}.lock"
        if _claimed_by.get(path) == caller:
            yield True
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = filelock.FileLock(path, thread_local=False)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        if not lock.is_locked:
            yield False
            return
        try:
            _claimed_by[path] = caller
            yield True
        finally:
            _claimed_by.pop(path, None)
            with suppress(OSError):  # filelock notices that a file it has just locked was deleted.
                path.unlink()
            lock.release()

    def _best(self, key: str, repeat: int, destination: str | None) -> Call | None:
        calls = self._by_key.get((key, repeat), [])
        if destination:
            calls = [call for call in calls if went_to(destination, call.destination, call.host)]
        return max(calls, key=lambda call: (call.status == 200, call.time), default=None)

    def _refresh(self) -> None:
        if self.folder.is_file():
            return self._read(self.folder)
        for folder, subfolders, names in os.walk(self.folder):
            # Hidden files are locks, drafts and other programs' copies, such as .ipynb_checkpoints.
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for name in sorted(names):
                if name.endswith((".jsonl", ".jsonl.gz")) and not name.startswith("."):
                    self._read(Path(folder, name))

    def _read(self, path: Path) -> None:
        if path in self._forgotten:
            return
        if path not in self._files:
            self._files[path] = RecordingFile(path, self._on_damage)
        try:
            for call in self._files[path].new_calls():
                self._by_key.setdefault((call.key, call.repeat), []).append(call)
                if call.status == 200 and "id" in call.response:
                    self._by_id.setdefault(str(call.response["id"]), []).append(call)
        except FileNotFoundError:  # Just deleted, or a link to nothing.
            pass
        except BaseException:
            # A file that was damaged, or half read at an interrupt, must next be read from its start.
            self._files, self._by_key, self._by_id = {}, {}, {}
            raise


def _not_from[Key](files: set[Path], index: dict[Key, list[Call]]) -> dict[Key, list[Call]]:
    left = {key: [call for call in calls if call.file not in files] for key, calls in index.items()}
    return {key: calls for key, calls in left.items() if calls}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]

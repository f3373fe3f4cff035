"""A note in the recordings folder names each batch that is still owed, so nobody buys its requests again."""

import json
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ctxlab.sources.recording_file import write_privately
from ctxlab.sources.recordings import Query, host_of, went_to

NOTE_VERSION = 1
UNCONFIRMED = "unconfirmed-"
_ABANDONED_SECONDS = 60  # A sweep touches the note each time it asks after the batch.


def custom_id(query: Query, repeat: int) -> str:
    return f"{query.key}-{repeat}"


@dataclass(frozen=True)
class Notes:
    """The notes of the batches at one destination."""

    folder: Path
    destination: str

    def write(self, note: Path, names: Collection[str]) -> None:
        """A note that would owe nothing is deleted."""
        if not names:
            return note.unlink(missing_ok=True)
        place = {"host": host_of(self.destination), "destination": self.destination}
        write_privately(note, json.dumps({"version": NOTE_VERSION, **place, "requests": sorted(names)}))

    def owing(self, names: Collection[str], pattern: str = "[!.]*.batch") -> Iterator[tuple[Path, list[str]]]:
        """Each note that owes any of the named requests, with all that it owes."""
        for note in sorted(self.folder.glob(pattern)):
            try:
                facts = json.loads(note.read_bytes())
                if facts["version"] != NOTE_VERSION:
                    raise ValueError(f"format version {facts['version']} needs a newer ctxlab")
                here = went_to(self.destination, facts.get("destination", ""), facts["host"])
                owes = here and any(name in names for name in facts["requests"])
            except FileNotFoundError:  # Another kernel has just collected it.
                continue
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(
                    f"{note} cannot be read ({error}). Delete it, and pass its name as batch_id."
                ) from None
            if owes:
                yield note, facts["requests"]

    def will_bring(self, name: str) -> bool:
        """Whether a running sweep is waiting for this request's batch. It is an error if that has stopped."""
        for note, _ in self.owing({name}):
            with suppress(FileNotFoundError):
                if time.time() > note.stat().st_mtime + _ABANDONED_SECONDS:
                    raise ValueError(
                        "Not sent: this request is already in a batch. Run its sweep again to collect it, "
                        f"or to pay for it again, delete {note}."
                    )
            return True
        return False

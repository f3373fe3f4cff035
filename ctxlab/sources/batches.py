"""Records answers through the Message Batches API, at half price and without paying twice."""

import json
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import sleep
from typing import Any

import anthropic

from ctxlab.accounting.usage import BATCH
from ctxlab.sources import wire
from ctxlab.sources.batch_notes import UNCONFIRMED, Notes
from ctxlab.sources.budget import cost_nothing
from ctxlab.sources.live import Live, claim_on
from ctxlab.sources.recordings import Query, destination_of
from ctxlab.sources.source import pauses
from ctxlab.sources.worst_case import charged, worst_case

POLL_SECONDS = 20.0
_MOST_REQUESTS, _MOST_BYTES = 100_000, 200_000_000
_NO_RESULT = "no result in its batch"

type Wanted = Mapping[str, tuple[Query, int]]


class Batches:
    """The batches of one live client."""

    def __init__(self, client: anthropic.Anthropic, live: Live) -> None:
        self._client, self._live = client, live
        self._destination = destination_of(str(client.base_url))
        self._notes = Notes(live.recordings.folder, self._destination)

    def resume(self, wanted: Wanted, batch_id: str | None = None) -> bool:
        """Collect whatever earlier batches hold for the `wanted` requests. Returns whether there were any."""
        found = bool(batch_id)
        if batch_id and wanted:
            failures = self._collect(batch_id, wanted)
            held = {name for name in wanted if failures.get(name) != _NO_RESULT}
            if not held:
                raise ValueError(
                    f"Batch {batch_id} holds none of the requests that are missing. "
                    "Check the id, or leave batch_id out to pay for them."
                )
            self._cross_off(held, f"{UNCONFIRMED}*.batch")
            self._cross_off(held, f"{batch_id}.batch")
        while any(self._notes.owing(wanted)):
            with self._one_at_a_time():  # Or a batch that is being submitted would look abandoned.
                owing = self._next_owing(wanted)
            if owing:
                self._collect_noted(*owing)
            found = True
        return found

    def submit(self, wanted: Wanted) -> dict[str, str]:
        """Send the requests in batches, wait, and record the answers. Returns why each other one has none."""
        failures: dict[str, str] = {}
        while True:
            with self._one_at_a_time():
                missing = self._unrecorded({name: wanted[name] for name in wanted if name not in failures})
                if not missing:
                    return failures
                # Another kernel may have submitted some of them meanwhile.
                owing = self._next_owing(missing) or self._create(self._first_chunk(missing))
            if owing:
                failures |= self._collect_noted(*owing)

    def _unrecorded(self, wanted: Wanted) -> Wanted:
        return {name: each for name, each in wanted.items() if not self._live.find(*each, self._destination)}

    @contextmanager
    def _one_at_a_time(self, name: str = "batch notes") -> Iterator[None]:
        for pause in pauses():
            with self._live.recordings.claim(name, threading.get_ident()) as claimed:
                if claimed:
                    yield
                    return
            sleep(pause)

    def _first_chunk(self, wanted: Wanted) -> Wanted:
        """As much as fits the API's limits and, at its worst case, what is left of the budget."""
        chunk: dict[str, tuple[Query, int]] = {}
        usd, size, betas = 0.0, 0, min(query.betas for query, _ in wanted.values())
        for name, (query, repeat) in wanted.items():
            if query.betas != betas:
                continue
            usd, size = usd + BATCH * worst_case(query.body), size + len(json.dumps(query.body))
            full = len(chunk) == _MOST_REQUESTS or size > _MOST_BYTES
            if chunk and (full or usd > self._live.budget.free_usd):
                break
            chunk[name] = (query, repeat)
        return chunk

    def _announce(self, note: Path, chunk: Wanted) -> Wanted:
        """Write the note, which stops new direct calls. Those under way finish, and are left out of it."""
        self._notes.write(note, chunk)
        left: Wanted = {}
        try:
            for request in chunk.values():
                with self._one_at_a_time(claim_on(*request, self._destination)):
                    pass
            left = self._unrecorded(chunk)
        finally:
            self._notes.write(note, left)
        return left

    def _create(self, chunk: Wanted) -> tuple[Path, Wanted] | None:
        self._live.recordings.require_room(sum(len(json.dumps(query.body)) for query, _ in chunk.values()))
        note = self._notes.folder / f"{UNCONFIRMED}{uuid.uuid4().hex}.batch"
        if not (chunk := self._announce(note, chunk)):
            return None
        requests: Any = [{"custom_id": name, "params": query.body} for name, (query, _) in chunk.items()]
        worst = {name: BATCH * worst_case(query.body) for name, (query, _) in chunk.items()}
        betas = ",".join(next(iter(chunk.values()))[0].betas)
        try:
            # Never retried: after a time-out, a second attempt could make a second batch.
            batch = self._client.with_options(max_retries=0).messages.batches.create(
                requests=requests, extra_headers={"anthropic-beta": betas} if betas else None
            )
        except anthropic.AnthropicError as error:
            if cost_nothing(error):
                note.unlink()
                worst = {}
            raise
        finally:
            self._live.uncollected |= worst
        print(f"Waiting for batch {batch.id}. It is safe to stop: running the sweep again collects it.")
        return note.rename(note.with_stem(batch.id)), chunk

    def _collect_noted(self, note: Path, owed: Wanted) -> dict[str, str]:
        try:
            failures = self._collect(note.stem, owed)
        except anthropic.NotFoundError as error:
            raise ValueError(
                f"Batch {note.stem} has expired or belongs to another key. "
                f"To pay for its requests again, delete {note}."
            ) from error
        self._cross_off(set(owed), note.name)
        return failures

    def _collect(self, batch_id: str, wanted: Wanted) -> dict[str, str]:
        """Record and charge the batch's answers. Returns why each other wanted request has none."""
        batches, live = self._client.messages.batches, self._live
        while (batch := batches.retrieve(batch_id)).processing_status != "ended":
            with suppress(OSError):  # Tells direct calls that the batch is worth waiting for.
                os.utime(self._notes.folder / f"{batch_id}.batch")
            sleep(POLL_SECONDS)
        failures = dict.fromkeys(wanted, _NO_RESULT)
        for entry in batches.results(batch_id):
            if (name := entry.custom_id) not in failures:
                continue
            query, repeat = wanted[name]
            result: Any = entry.result.to_dict(mode="json", warnings=False)
            if result["type"] != "succeeded":
                detail = wire.error_message(result.get("error"))
                failures[name] = f"{result['type']} in its batch" + (f": {detail}" if detail else "")
                usd = 0.0
            elif wire.is_answer(query.path, message := result["message"]):
                if not live.find(query, repeat, self._destination):
                    live.recordings.add(query, repeat, self._destination, batch.created_at, 200, message)
                usd = charged(query.body, message)
                del failures[name]
            else:
                failures[name] = "its result in the batch is not a message"
                usd = BATCH * worst_case(query.body)
            live.budget.charge(usd - live.uncollected.pop(name, 0.0))
        return failures

    def _next_owing(self, wanted: Wanted) -> tuple[Path, Wanted] | None:
        for note, owed in self._notes.owing(wanted):
            if note.name.startswith(UNCONFIRMED):
                raise ValueError(
                    "A run stopped while submitting these requests, so a batch may exist. If "
                    "client.messages.batches.list() shows it, pass its id as batch_id. "
                    f"If not, delete {note}."
                )
            return note, {name: wanted[name] for name in owed if name in wanted}
        return None

    def _cross_off(self, names: set[str], pattern: str) -> None:
        with self._one_at_a_time():
            for note, owed in self._notes.owing(names, pattern):
                self._notes.write(note, set(owed) - names)

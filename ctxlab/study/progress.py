"""The learner's answers, in SQLite, and what follows from them.

The review schedule is worked out from the answers and not stored, so two kernels cannot disagree on it.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from fsrs import Card, Rating, Scheduler

from ctxlab.paths import data_folder

# Each takes the file to the next format version.
_MIGRATIONS = (
    "CREATE TABLE answers (sitting TEXT, question TEXT, topic TEXT, correct INTEGER, at REAL,"
    " PRIMARY KEY (sitting, question))",
    "CREATE TABLE mock (sitting TEXT, state TEXT)",
)
FORMAT_VERSION = len(_MIGRATIONS)


class Answer(NamedTuple):
    sitting: str
    question: str
    topic: str
    right: bool
    at: float  # Seconds since 1970.


def progress_file() -> Path:
    return data_folder() / "progress.sqlite"


@contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    """One transaction, which a kill leaves either whole or undone."""
    path = progress_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=30)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise ValueError(f"{path} is in format version {version}, which needs a newer ctxlab.")
            for reached, statement in enumerate(_MIGRATIONS[version:], version + 1):
                database.execute(statement)
                database.execute(f"PRAGMA user_version = {reached}")
            yield database
    except (sqlite3.Error, OSError) as error:
        raise ValueError(f"Cannot use your progress in {path}: {error}. It was left as it is.") from None


def record(answer: Answer) -> None:
    """Save an answer. Changing your mind within one sitting replaces it."""
    with _opened() as database:
        database.execute("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?, ?)", answer)


def forget(sitting: str, question: str) -> None:
    with _opened() as database:
        database.execute("DELETE FROM answers WHERE sitting = ? AND question = ?", (sitting, question))


def answers() -> list[Answer]:
    """Every saved answer, oldest first. Asking creates nothing."""
    if not progress_file().exists():
        return []
    with _opened() as database:
        rows = database.execute("SELECT * FROM answers ORDER BY at, rowid").fetchall()
    return [Answer(sitting, question, topic, bool(right), at) for sitting, question, topic, right, at in rows]


def save_mock(sitting: str, state: dict[str, Any]) -> None:
    """Keep the mock in progress, of which there is one at a time."""
    with _opened() as database:
        database.execute("DELETE FROM mock")
        database.execute("INSERT INTO mock VALUES (?, ?)", (sitting, json.dumps(state)))


def saved_mock() -> tuple[str, dict[str, Any]] | None:
    with _opened() as database:
        row = database.execute("SELECT * FROM mock").fetchone()
    return (row[0], json.loads(row[1])) if row else None


def forget_mock(sitting: str) -> None:
    with _opened() as database:
        database.execute("DELETE FROM mock WHERE sitting = ?", (sitting,))


def due_times(history: Iterable[Answer]) -> dict[str, float]:
    """When FSRS wants each answered question seen again, soonest first."""
    # No learning steps: a question answered rightly at first sight needs no repeat ten minutes later.
    scheduler = Scheduler(learning_steps=(), enable_fuzzing=False)
    cards: dict[str, Card] = {}
    for answer in history:
        card = cards.get(answer.question) or Card(card_id=len(cards))
        rating = Rating.Good if answer.right else Rating.Again
        cards[answer.question], _ = scheduler.review_card(
            card, rating, datetime.fromtimestamp(answer.at, UTC)
        )
    return {name: cards[name].due.timestamp() for name in sorted(cards, key=lambda name: cards[name].due)}


def scores(history: Iterable[Answer], group_of: Mapping[str, str]) -> dict[str, tuple[int, int]]:
    """(right, answered) for each group of question ids. Only the latest answer to each question counts."""
    totals: dict[str, tuple[int, int]] = {}
    for question, is_right in {answer.question: answer.right for answer in history}.items():
        if group := group_of.get(question):
            right, answered = totals.get(group, (0, 0))
            totals[group] = (right + is_right, answered + 1)
    return totals

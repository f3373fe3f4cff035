"""A user's cases, from a CSV or JSON file as people save them, or from a list."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ctxlab.accounting.content import Json

type Cases = str | PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]

MAX_BYTES = 50_000_000
_TITLE_ROWS = 20  # The most that may stand above a header.


def read_cases(source: Cases, required: Sequence[str], may_be_empty: Sequence[str] = ()) -> list[Json]:
    """One dict a case, with lower-case names. Text stays text, so 007 is not 7, and an empty cell is None.

    A file is UTF-8: CSV with commas, semicolons or tabs; a JSON list, alone or as an object's only list; or
    JSON lines. `required` are the columns that it must have, and "request|text" accepts either name for the
    first. Each needs a value in every row, unless it is in `may_be_empty`.
    """
    names = {other: spelt.partition("|")[0] for spelt in required for other in spelt.split("|")}
    wanted = list(dict.fromkeys(names.values()))
    if isinstance(source, str | PathLike):
        where, numbered = str(source), _in_file(Path(source).expanduser(), names)
    else:
        rows = source.to_dict("records") if isinstance(source, pd.DataFrame) else source
        where, numbered = "The list", _numbered(rows)
    cases = []
    for place, row in numbered:
        if not isinstance(row, Mapping):
            raise ValueError(f"{where}, {place}: expected the fields {', '.join(wanted)}, not {row!r:.60}.")
        given = {_name(key): _cell(value) for key, value in row.items() if _name(key)}
        case = {key if names.get(key, key) in given else names[key]: value for key, value in given.items()}
        if len(case) < len(given):
            name = Counter(names[key] for key in given if key not in case).most_common(1)[0][0]
            both = " and ".join(key for key in given if names.get(key) == name)
            raise ValueError(f"{where} has the columns {both}. Rename the one that you mean to {name}.")
        if all(value is None for value in case.values()):
            continue
        if missing := [name for name in wanted if case.get(name) is None and name not in may_be_empty]:
            raise ValueError(f"{where}, {place}: there is no {missing[0]}.")
        cases.append(case)
    if not cases:
        raise ValueError(f"{where} holds no cases.")
    if absent := [name for name in wanted if not any(name in case for case in cases)]:
        raise ValueError(f"{where} has no field {absent[0]!r}. It has: {', '.join(cases[0])}.")
    return [dict.fromkeys(wanted) | case for case in cases]


def _name(key: object) -> str:
    return str(key).strip().casefold()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    return None if pd.api.types.is_scalar(value) and pd.isna(value) else value


def _numbered(rows: Any) -> Iterator[tuple[str, Any]]:
    listed = [rows] if isinstance(rows, Mapping) or not isinstance(rows, Iterable) else rows
    return ((f"item {number}", row) for number, row in enumerate(listed, 1))


def _in_file(path: Path, names: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 10**6} MB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        suffix = path.suffix.lower()
        if suffix == ".json" or (text.lstrip()[:1] in ("[", "{") and suffix not in (".csv", ".tsv")):
            yield from _numbered(_json_rows(text, path))
        else:
            yield from _csv_rows(text, names, path)
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. In a spreadsheet, save it as "CSV UTF-8".') from None
    except (json.JSONDecodeError, csv.Error, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {error}.") from None


def _json_rows(text: str, path: Path) -> Any:
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    found = json.loads(text)
    members = found.values() if isinstance(found, dict) else ()
    lists = [each for each in members if isinstance(each, list) and each and isinstance(each[0], dict)]
    return lists[0] if len(lists) == 1 else found


def _csv_rows(text: str, names: Mapping[str, str], path: Path) -> Iterator[tuple[str, Any]]:
    """The header is the first row that names every required column, which also settles the delimiter."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for _, header in zip(range(_TITLE_ROWS), reader, strict=False):
            if {names.get(_name(cell)) for cell in header} >= set(names.values()):
                reader = csv.reader(io.StringIO(text), reader.dialect, strict=True)
                yield from _under(header, reader, path)
                return
    columns = " and ".join(dict.fromkeys(names.values()))
    raise ValueError(f"{path} needs a header row with the columns {columns}. It begins: {text[:80]!r}")


def _under(header: list[str], reader: Any, path: Path) -> Iterator[tuple[str, Any]]:
    if twice := [name for name, count in Counter(map(_name, header)).items() if name and count > 1]:
        raise ValueError(f"{path} has two columns called {twice[0]}.")
    next(row for row in reader if row == header)
    for row in reader:
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(
                f"{path}, line {reader.line_num}: more cells than the header has. "
                "Put quotes round a text that holds the delimiter."
            )
        if row != header and row != ["```"]:  # The end of a table that was pasted from a chat.
            yield f"line {reader.line_num}", dict(zip(header, [*row, *[""] * len(header)], strict=False))

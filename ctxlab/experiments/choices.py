"""What tools and Skills have in common: labelled requests, what a search finds, and which get confused."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ctxlab.accounting.content import Json
from ctxlab.agent.tool_search import Search, keywords
from ctxlab.experiments.case_files import Cases, read_cases
from ctxlab.experiments.evaluate import plain_fields
from ctxlab.experiments.scoring import SCORED
from ctxlab.sources.tool_index import RESULTS, words

type Options = Sequence[Json] | Mapping[str, str]  # Tool definitions, or each Skill's description by name.
type Arms = dict[str, Callable[[Json], Json]]

NONE = "none"
_EXAMPLES = 3
_BLOCK = 128  # Descriptions compared at once, which bounds the memory.


def read_requests(
    source: Cases, names: Collection[str], kind: str, respell: Callable[[str], str] = str
) -> list[Json]:
    """Each request's `text`, the name that it `needs`, and its other columns.

    `kind` is the column of names, "tool" or "skill". An empty cell or "none" needs nothing.
    With "a|b", "a|none" or a JSON list, either is right.
    """
    if NONE in names:
        raise ValueError(
            f'Rename the tool or Skill called "{NONE}": that label means that nothing is needed.'
        )
    known = {name.casefold(): name for name in (*names, NONE)} | {name: name for name in names}

    def name_of(label: str, text: str) -> str:
        if found := known.get(respell(label)) or known.get(respell(label).casefold()):
            return found
        close = [name for name in names if name.endswith(f"__{label}")]  # Two servers have this name.
        close = close or difflib.get_close_matches(label, names, 1)
        hint = f" Did you mean {' or '.join(close)}?" if close else f' Write "{NONE}" if it needs nothing.'
        raise ValueError(
            f"The request {text[:80]!r} needs {label!r}, which is not offered to the model.{hint}"
        )

    columns = ["request|text|query|prompt", f"{kind}|{kind}s|needs|gold|expected"]
    requests = read_cases(source, columns, may_be_empty=[kind])
    for request in requests:
        text, given = request.pop("request"), request.pop(kind)
        if isinstance(text, list | dict):
            raise ValueError(f"A request must be text, not {text!r:.80}.")
        request["text"] = str(text)
        parts = given if isinstance(given, list | tuple) else str(given or "").split("|")
        needs = [name_of(label, request["text"]) for part in parts if (label := str(part).strip())]
        request["needs"] = "|".join(sorted(dict.fromkeys(needs), key=lambda name: name == NONE)) or NONE
    return requests


def accepted(case: Mapping[Any, Any]) -> list[str]:
    """The names that are right for a case, or for a row."""
    return str(case["needs"]).split("|")


def check_offered(case: Json, names: Collection[str], version: str) -> None:
    """A request that was written for other tools or Skills would count as a miss, whatever the model did."""
    if not any(name == NONE or name in names for name in accepted(case)):
        raise ValueError(
            f"The request {case['text'][:80]!r} needs {case['needs']}, which is not in {version}. "
            "Use requests that were written for these, and keep the names the same in each version."
        )


def finder(search: Search = keywords) -> Callable[[Json], list[str]]:
    """A function from a case to the first five names that `search` finds. It indexes each catalogue once."""
    indexes: dict[int, tuple[Options, Callable[[str], Iterable[str]], set[str]]] = {}

    def find(case: Json) -> list[str]:
        options = case["skills"] if isinstance(case.get("skills"), Mapping) else case["tools"]
        if id(options) not in indexes:  # The entry keeps `options` alive, so its id is never used again.
            indexes[id(options)] = options, search(_definitions(options)), set(_descriptions(options))
        _, index, names = indexes[id(options)]
        found = list(index(case["text"]))[:RESULTS]
        if unknown := [name for name in found if not isinstance(name, str) or name not in names]:
            raise ValueError(f"A search must return names from the catalogue, not {unknown[0]!r:.80}.")
        return found

    return find


def retrieval(cases: Sequence[Json], searches: Mapping[str, Search] | None = None) -> pd.DataFrame:
    """Whether each search has the needed name in its first five, as rows for `compare`. No model is called.

    `found` holds the five, and `chose` the first of them. Requests that need nothing are left out.
    """
    rows = []
    for arm, search in (searches or {"keywords": keywords}).items():
        find = finder(search)
        for position, case in enumerate(cases):
            if case["needs"] != NONE:
                found = find(case)
                outcome = "correct" if set(found) & set(accepted(case)) else "wrong"
                result = {"found": ", ".join(found), "chose": next(iter(found), NONE), "outcome": outcome}
                rows.append(plain_fields(case) | {"case": position, "arm": arm} | result)
    if not rows:
        raise ValueError("No request needs a tool or a Skill, so there is nothing to search for.")
    return pd.DataFrame(rows).assign(source="calculated", model="search alone")


def mistakes(rows: pd.DataFrame) -> pd.DataFrame:
    """Each request for which something else was chosen than it needs. Rows need the column `chose`."""
    if "chose" not in rows:
        raise ValueError("Pass the rows through tool_choice.with_choices or triggers.with_choices first.")
    failed = rows[rows["outcome"].isin(SCORED) & (rows["outcome"] != "correct")]
    # The right call in the wrong form is no fault of a description.
    confused = [row["chose"] not in accepted(row) for row in failed[["needs", "chose"]].to_dict("records")]
    return failed.loc[confused, ["arm", "text", "needs", "chose"]].reset_index(drop=True)


def confusions(rows: pd.DataFrame) -> pd.DataFrame:
    """What was chosen in place of what, in each arm, most often first."""
    pairs = mistakes(rows).groupby(["arm", "needs", "chose"], sort=False)["text"]
    return _worst_first(pairs.agg(times="size", example="first").reset_index(), "times", rows)


def rewrite_first(rows: pd.DataFrame) -> pd.DataFrame:
    """The descriptions behind most mistakes in each arm, with three of the requests. `mistakes` has them all.

    One that is `missed` needs your users' words. One `wrongly chosen` needs to say what it is not for.
    """
    wrong = mistakes(rows)
    missed = wrong.assign(name=wrong["needs"].map(lambda needs: needs.split("|")), missed=1).explode("name")
    both = pd.concat([missed, wrong.assign(name=wrong["chose"], missed=0)])
    table = (
        both[both["name"] != NONE]
        .groupby(["arm", "name"], sort=False)
        .agg(mistakes=("missed", "size"), missed=("missed", "sum"), requests=("text", _quoted))
    )
    table.insert(2, "wrongly chosen", table["mistakes"] - table["missed"])
    return _worst_first(table.reset_index(), "mistakes", rows)


def _quoted(texts: pd.Series) -> str:
    return " ".join(f'"{text}"' for text in texts.unique()[:_EXAMPLES])


def _worst_first(table: pd.DataFrame, count: str, rows: pd.DataFrame) -> pd.DataFrame:
    arm_order = pd.Index(rows["arm"].unique()).get_indexer(pd.Index(table["arm"]))
    return table.iloc[np.lexsort((-table[count].to_numpy(), arm_order))].reset_index(drop=True)


def alike(options: Options, least: float = 0.6) -> pd.DataFrame:
    """Each description with its nearest, where they are nearly alike, closest first. No model is called.

    `similarity` is from 0 to 1: the cosine of their words, with rare words counting most (TF-IDF).
    """
    described = _descriptions(options)
    names, vectors = list(described), _word_vectors(described.values())
    pairs = {}
    for start in range(0, len(names), _BLOCK):
        # Dense, since most pairs share a word.
        scores = vectors @ vectors[start : start + _BLOCK].T.toarray()
        np.fill_diagonal(scores[start:], -1)
        for own, nearest in enumerate(scores.argmax(axis=0), start):
            if (score := round(float(scores[nearest, own - start]), 2)) >= max(least, 0):
                pairs[min(own, nearest), max(own, nearest)] = score
    found = [(names[one], names[other], score) for (one, other), score in pairs.items()]
    return pd.DataFrame(sorted(found, key=lambda pair: -pair[2]), columns=["one", "other", "similarity"])


def _word_vectors(texts: Collection[str]) -> Any:
    columns: dict[str, int] = {}
    places = [
        (row, columns.setdefault(word, len(columns)))
        for row, text in enumerate(texts)
        for word in dict.fromkeys(words(text))
    ]
    rows, used = np.array(places, dtype=int).reshape(-1, 2).T
    weights = 1 + np.log((1 + len(texts)) / (1 + np.bincount(used)[used]))
    weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
    return sparse.csr_array((weights, (rows, used)), (len(texts), len(columns)), dtype=np.float32)


def _descriptions(options: Options) -> Mapping[str, str]:
    if isinstance(options, Mapping):
        if not all(isinstance(text, str) for text in options.values()):
            raise ValueError("Give a list of tools, such as all_tools(catalogue), or descriptions by name.")
        return options
    return {tool["name"]: tool.get("description") or "" for tool in options}


def _definitions(options: Options) -> Sequence[Json]:
    if isinstance(options, Mapping):
        return [{"name": name, "description": text} for name, text in options.items()]
    return options

"""Does a Skill fire when it should, and only then? The same requests under three styles of description."""

import re
import tomllib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import pandas as pd

from ctxlab.accounting.policies import check_counts
from ctxlab.agent.skills import EXAMPLES, listing, read_skills
from ctxlab.experiments.intervals import accuracy
from ctxlab.experiments.scoring import Outcome, text_of
from ctxlab.experiments.settings import settings
from ctxlab.experiments.sweep import Trial

NONE = "none"
INSTRUCTIONS = """\
You route each request to one skill. Reply with the name of the skill that fits, or none if no skill fits.

Skills:
- passwords: Resets a locked account. Use when the user cannot sign in.
- rooms: Books meeting rooms. Use when the user needs a place to meet.
{listing}"""
# A small model follows the format only after examples. They use two extra Skills that are never tested.
WORKED_EXAMPLES = {
    "Find us somewhere to meet at three.": "rooms",
    "How tall is Mount Kenya?": NONE,
    "I am locked out of my laptop.": "passwords",
    "Tell me a joke about penguins.": NONE,
}


def _data() -> dict[str, Any]:
    return tomllib.loads((EXAMPLES.parent / "triggers.toml").read_text(encoding="utf-8"))


def description_styles() -> dict[str, dict[str, str]]:
    """For each style, the description of each example Skill."""
    precise = {skill.name: skill.description for skill in read_skills(EXAMPLES)}
    return {**_data()["descriptions"], "precise": precise}


def labelled_requests() -> list[dict[str, str]]:
    """Each request's text, its kind, and the Skill it needs."""
    data = _data()
    groups = [("needs a Skill", name, texts) for name, texts in data["needed"].items()]
    groups += [(kind, NONE, texts) for kind, texts in data["not_needed"].items()]
    return [{"text": text, "kind": kind, "needs": needs} for kind, needs, texts in groups for text in texts]


def trigger_request(model: str, descriptions: Mapping[str, str], text: str) -> dict[str, Any]:
    messages = []
    for asked, answer in [*WORKED_EXAMPLES.items(), (text, None)]:
        messages.append({"role": "user", "content": f'Which skill fits the request "{asked}"'})
        if answer:
            messages.append({"role": "assistant", "content": answer})
    return {
        **settings(model, answer_tokens=16),
        "system": INSTRUCTIONS.format(listing=listing(descriptions.items())),
        "messages": messages,
    }


def loaded(reply: str, names: Collection[str]) -> str:
    """The first listed Skill that a reply names. An invented name loads nothing, just as "none" does."""
    options = {*names, *WORKED_EXAMPLES.values()}
    return next((word for word in re.findall(r"\w[\w-]*", reply.lower()) if word in options), NONE)


def _score(names: Collection[str], needs: str, message: Any) -> Outcome:
    return "correct" if loaded(text_of(message), names) == needs else "wrong"


def trigger_trials(model: str, styles: Mapping[str, Mapping[str, str]], repeats: int = 1) -> list[Trial]:
    check_counts(repeats=repeats)
    return [
        Trial(
            trigger_request(model, descriptions, request["text"]),
            partial(_score, descriptions, request["needs"]),
            labels={"style": style, **request},
            group=style,
            repeat=repeat,
        )
        for style, descriptions in styles.items()
        for request in labelled_requests()
        for repeat in range(repeats)
    ]


def mistake_rates(rows: pd.DataFrame) -> pd.DataFrame:
    """Missed triggers among requests that need a Skill, and false ones among those that need none."""
    needs_none = rows["needs"] == NONE
    # Requests for one Skill share its description, and the repeats of any request share its text.
    rows = rows.assign(
        mistake=needs_none.map({True: "false", False: "missed"}),
        shared=rows["text"].where(needs_none, rows["needs"]),
    )
    table = accuracy(rows, ["mistake", "style"], cluster="shared")
    return table.assign(
        rate=1 - table["accuracy"],
        low=1 - table["high"],
        high=1 - table["low"],
        unscored=table["truncated"] + table["refused"] + table["error"],
    ).set_index(["mistake", "style"])[["wrong", "n", "rate", "low", "high", "unscored"]]

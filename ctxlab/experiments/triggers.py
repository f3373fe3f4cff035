"""Does a Skill load when it should, and only then? The same requests under each set of descriptions."""

import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.agent.skills import EXAMPLES, descriptions, listing
from ctxlab.experiments.case_files import Cases
from ctxlab.experiments.choices import NONE, Arms, accepted, check_offered, read_requests
from ctxlab.experiments.evaluate import plain_fields
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.scoring import last_line, text_of
from ctxlab.experiments.settings import settings

type Library = str | Path | Mapping[str, str]  # A folder of Skills, or each one's description by name.

INSTRUCTIONS = """\
You route each request to one skill. Reply with the name of the skill that fits, or none if no skill fits.

Skills:
"""
ANSWER_TOKENS = 400
_LAST_LINE = '\nEnd with the line "Answer: NAME", or "Answer: none" if no skill is meant for this request.'
# The recorded run shows the format by worked examples, about two more Skills. A user's run has neither.
_SHOWN_SKILLS = {
    "passwords": "Resets a locked account. Use when the user cannot sign in.",
    "rooms": "Books meeting rooms. Use when the user needs a place to meet.",
}
_WORKED_EXAMPLES = {
    "Find us somewhere to meet at three.": "rooms",
    "How tall is Mount Kenya?": NONE,
    "I am locked out of my laptop.": "passwords",
    "Tell me a joke about penguins.": NONE,
}


def _data() -> dict[str, Any]:
    return tomllib.loads((EXAMPLES.parent / "triggers.toml").read_text(encoding="utf-8"))


def description_styles() -> dict[str, dict[str, str]]:
    """For each style, the description of each example Skill."""
    return {**_data()["descriptions"], "precise": descriptions(EXAMPLES)}


def labelled_requests() -> list[dict[str, str]]:
    """120 model-written, model-labelled requests for the example Skills."""
    data = _data()
    groups = [("needs a Skill", name, texts) for name, texts in data["needed"].items()]
    groups += [(kind, NONE, texts) for kind, texts in data["not_needed"].items()]
    return [{"text": text, "kind": kind, "needs": needs} for kind, needs, texts in groups for text in texts]


def cases(skills: Library | None = None, requests: Cases | None = None) -> list[Json]:
    """A case for each request, with its `text` and the Skill that it `needs`. Give both, or neither for ours.

    requests: a CSV or JSON file, or a list, with the columns `request` and `skill`, which may be "none".
    """
    if (skills is None) != (requests is None):
        raise ValueError("Give both your Skills and your requests: ours are only for the example Skills.")
    listed = _described(EXAMPLES if skills is None else skills)
    shared = {"skills": listed, "examples": _WORKED_EXAMPLES if skills is None else {}}
    made = []
    for case in read_requests(labelled_requests() if requests is None else requests, listed, "skill"):
        # For cluster="topic": the requests for one Skill succeed or fail together, with its description.
        needs_none = case["needs"] == NONE
        when = "none is needed" if needs_none else "a Skill is needed"
        made.append({"topic": case["text" if needs_none else "needs"]} | case | shared | {"when": when})
    return made


def _described(library: Library) -> Mapping[str, str]:
    return library if isinstance(library, Mapping) else descriptions(library)


def request(model: str, skills: Mapping[str, str], case: Json) -> Json:
    """List the Skills, and ask which one the case needs."""
    check_offered(case, skills, "these Skills")
    if extra := sorted(skills.keys() - case["skills"].keys()):
        raise ValueError(
            f"The Skill {extra[0]!r} is not among those of the cases, so loading it would go unnoticed. "
            "Make the cases from the version that has every Skill."
        )
    messages = []
    for asked, answer in [*case["examples"].items(), (case["text"], None)]:
        messages.append({"role": "user", "content": f'Which skill fits the request "{asked}"'})
        messages += [{"role": "assistant", "content": answer}] if answer else []
    if case["examples"]:
        system = INSTRUCTIONS + listing({**_SHOWN_SKILLS, **skills}.items())
        return settings(model, answer_tokens=16) | {"system": system, "messages": messages}
    messages[-1]["content"] += _LAST_LINE
    block = {"type": "text", "text": INSTRUCTIONS + listing(skills.items())}
    cached = [block | {"cache_control": {"type": "ephemeral"}}]
    return settings(model, ANSWER_TOKENS) | {"system": cached, "messages": messages}


def arms(model: str, versions: Mapping[str, Library]) -> Arms:
    """An arm for each version of the descriptions, such as {"old": "skills", "new": "skills-draft"}."""
    return {name: partial(request, model, _described(library)) for name, library in versions.items()}


def chosen(case: Json, reply: Any) -> str:
    """The first Skill that a reply names, in its last `Answer:` line if it has one.

    An invented name loads nothing, just as "none" does.
    """
    names: Collection[str] = [*case["skills"], *case["examples"].values(), NONE]
    spelt = {name.casefold(): name for name in sorted(names, key=len, reverse=True)}
    answer = (last_line(text := text_of(reply)) or text).casefold()
    found = re.search(rf"(?<![\w-])({'|'.join(map(re.escape, spelt))})(?![\w-])", answer)
    return spelt[found[1]] if found else NONE


def score(case: Json, reply: Any) -> bool:
    return chosen(case, reply) in accepted(case)


def with_choices(rows: pd.DataFrame, all_cases: Sequence[Json]) -> pd.DataFrame:
    """`evaluate`'s rows, with the Skill that each reply `chose`, for `confusions` and `rewrite_first`."""
    replies = zip(rows["case"], rows["message"], strict=True)
    return rows.assign(chose=[chosen(all_cases[case], reply) if reply else NONE for case, reply in replies])


def trigger_trials(model: str, styles: Mapping[str, Mapping[str, str]], repeats: int = 1) -> list[Trial]:
    """The example requests as trials for `sweep`, under each style of describing the example Skills."""
    check_counts(repeats=repeats)
    return [
        Trial(arm(case), partial(score, case), {"style": style} | plain_fields(case), style, repeat)
        for style, arm in arms(model, styles).items()
        for case in (each | {"skills": styles[style]} for each in cases())
        for repeat in range(repeats)
    ]

"""Generator and verifier: turn an order into JSON, and revise it until a verifier accepts it.

Replies are only ever parsed as JSON. No verifier sees the right answer, which is kept for scoring.
"""

import json
import random
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from itertools import cycle, islice
from typing import Any

import anthropic
import pandas as pd
from jsonschema import Draft202012Validator

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.experiments.evaluate import evaluate
from ctxlab.experiments.scoring import text_of
from ctxlab.experiments.settings import settings

# Given the drafts so far, a verifier returns what to tell the generator, or None to accept the last one.
type Verifier = Callable[[Sequence[str]], str | None]

SYSTEM = (
    'Turn the order into one line of JSON with exactly these keys: "city" (string), "quantity" (integer), '
    '"date" (YYYY-MM-DD), "shipping" ("air", "sea" or "road"). Only if the order gives one, add "reference" '
    '(capitals and digits only), "grams" (integer) or "phone" (digits only). Reply with the JSON only.'
)
REVIEW = (
    "Check that JSON against the instructions and the order. "
    "Reply with the JSON: corrected if it has a mistake, unchanged if not."
)
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "quantity": {"type": "integer", "minimum": 1},
        "date": {"type": "string", "format": "date"},
        "shipping": {"enum": ["air", "sea", "road"]},
        "reference": {"type": "string", "pattern": "^[A-Z0-9]+$"},
        "grams": {"type": "integer"},
        "phone": {"type": "string", "pattern": "^[0-9]+$"},
    },
    "required": ["city", "quantity", "date", "shipping"],
    "additionalProperties": False,
}
KINDS = ("plain", "reference", "grams", "phone")  # Each but the first adds a value that needs converting.
DRAFT_TOKENS = 400
CITIES = ("Oslo", "Lima", "Perth", "Cairo", "Porto", "Osaka", "Dublin", "Boston")
_ITEMS = ("lamps", "chairs", "desks", "kettles", "printers", "bicycles")
_QUANTITIES = {"three": 3, "eight": 8, "fifteen": 15, "twenty": 20, "6": 6, "45": 45, "120": 120, "300": 300}
_CARRIERS = {"air": "air", "plane": "air", "sea": "sea", "boat": "sea", "road": "road", "truck": "road"}
_DATES = ("{0:%Y-%m-%d}", "{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0.year}")
_WORDINGS = (
    "Please send {quantity} {item} to {city} by {carrier} on {day}.",
    "We need {quantity} {item} in {city} on {day}. Ship them by {carrier}.",
    "On {day}, {quantity} {item} should go by {carrier} to our {city} office.",
)


def orders(count: int, seed: int = 0) -> list[Json]:
    """Seeded orders, of each kind in turn. A longer list begins with the shorter one."""
    check_counts(order_count=count)
    draw, made = random.Random(seed), []
    for kind in islice(cycle(KINDS), count):
        city, item = draw.choice(CITIES), draw.choice(_ITEMS)
        quantity, carrier = draw.choice(list(_QUANTITIES)), draw.choice(list(_CARRIERS))
        day = date(2027, 1, 1) + timedelta(draw.randrange(365))
        text = draw.choice(_WORDINGS).format(
            quantity=quantity, item=item, city=city, carrier=carrier, day=draw.choice(_DATES).format(day)
        )
        values = (city, _QUANTITIES[quantity], day.isoformat(), _CARRIERS[carrier])
        answer = dict(zip(SCHEMA["required"], values, strict=True))
        if kind != "plain":
            sentence, answer[kind] = _extra(kind, draw)
            text += f" {sentence}"
        made.append({"text": text, "answer": answer, "kind": kind})
    return made


def _extra(kind: str, draw: random.Random) -> tuple[str, Any]:
    """A value as people write it, and as the schema wants it."""
    number = draw.randrange(11, 100)
    if kind == "grams":
        return f"The shipment weighs {number / 10} kg.", number * 100
    if kind == "phone":
        written = f"({draw.randrange(201, 990)}) 555-01{number}"
        return f"Call {written} first.", "".join(filter(str.isdigit, written))
    written = f"{draw.choice(('po', 'wk', 'ex'))}-{number}{draw.choice('abcd')}"
    return f"Our reference is {written}.", written.replace("-", "").upper()


def parse(draft: str) -> Any:
    """The JSON object in a draft, ignoring a code fence or words around it; None if there is none."""
    try:
        return json.loads(draft[draft.find("{") : draft.rfind("}") + 1])
    except (ValueError, RecursionError):
        return None


def schema_faults(draft: str, schema: Json) -> list[str]:
    if (value := parse(draft)) is None:
        return ["it is not a JSON object"]
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return sorted(": ".join([*map(str, fault.path), fault.message]) for fault in validator.iter_errors(value))


def no_verifier(drafts: Sequence[str]) -> None:
    return None


def same_prompt(drafts: Sequence[str]) -> str | None:
    """The model reviews the draft under the generator's own prompt, and accepts it by repeating it."""
    said = [parse(draft) or draft for draft in drafts[-2:]]
    return None if len(said) == 2 and said[0] == said[1] else REVIEW


def schema_check(drafts: Sequence[str]) -> str | None:
    faults = "; ".join(schema_faults(drafts[-1], SCHEMA))
    return f"A schema check rejected that JSON: {faults}. Reply with the corrected JSON." if faults else None


LENSES: dict[str, Verifier] = {"none": no_verifier, "same prompt": same_prompt, "schema": schema_check}


def generate_and_verify(
    client: anthropic.Anthropic,
    model: str,
    tasks: Sequence[Json],
    verifiers: Mapping[str, Verifier],
    rounds: int = 4,
) -> pd.DataFrame:
    """The rows of `evaluate` for each verifier and each cap on drafts, from 1 to `rounds`.

    `verifier`, `round` and `task` label a row, which adds the last `draft` and the number of `calls`.
    All start from the same first drafts, and a reply that several rows share is bought once.
    """
    check_counts(rounds=rounds)
    caps = {f"{name}, round {n}": (name, n) for name in verifiers for n in range(1, rounds + 1)}
    arms = {arm: partial(_revised, model, verifiers[name], n) for arm, (name, n) in caps.items()}
    easiest = "kind == 'plain'" if any(order.get("kind") == "plain" for order in tasks) else None
    rows = evaluate(client, tasks, arms, _score, easiest=easiest)
    rows[["verifier", "round"]] = pd.DataFrame([caps[arm] for arm in rows["arm"]])
    return rows.assign(task=rows["case"], draft=rows["reply"], calls=rows["replies"].map(len))


def _score(order: Json, reply: Any) -> bool:
    return bool(parse(text_of(reply)) == order["answer"])


def _revised(model: str, verifier: Verifier, max_drafts: int, order: Json) -> Generator[Json, Any]:
    messages, drafts = [{"role": "user", "content": order["text"]}], []
    for _ in range(max_drafts):
        reply = yield settings(model, DRAFT_TOKENS) | {"system": SYSTEM, "messages": messages}
        drafts.append(text_of(reply).strip() or "(no reply)")  # The API refuses an empty message.
        if not (feedback := verifier(drafts)):
            return
        turn = [{"role": "assistant", "content": drafts[-1]}, {"role": "user", "content": feedback}]
        messages = [*messages, *turn]

"""Generator and verifier: turn an order into JSON, and revise it until a verifier accepts it.

Replies are only ever parsed as JSON. No verifier sees the right answer, which is kept for scoring.
"""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from itertools import cycle, islice
from typing import Any

import anthropic
import pandas as pd
from jsonschema import Draft202012Validator

from ctxlab.accounting.policies import check_counts
from ctxlab.experiments.rounds import Steps, in_rounds
from ctxlab.experiments.scoring import SCORED, Outcome, text_of
from ctxlab.experiments.settings import settings
from ctxlab.experiments.sweep import Trial, sweep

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
_COSTS = ("calls", "tokens", "usd")


@dataclass(frozen=True)
class Order:
    text: str
    answer: dict[str, Any]
    kind: str

    def score(self, message: Any) -> Outcome:
        return "correct" if parse(text_of(message)) == self.answer else "wrong"


def orders(count: int, seed: int = 0) -> list[Order]:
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
        made.append(Order(text, answer, kind))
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


def schema_faults(draft: str) -> list[str]:
    if (value := parse(draft)) is None:
        return ["it is not a JSON object"]
    validator = Draft202012Validator(SCHEMA, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return sorted(": ".join([*map(str, fault.path), fault.message]) for fault in validator.iter_errors(value))


def no_verifier(drafts: Sequence[str]) -> None:
    return None


def same_prompt(drafts: Sequence[str]) -> str | None:
    """The model reviews the draft under the generator's own prompt, and accepts it by repeating it."""
    said = [parse(draft) or draft for draft in drafts[-2:]]
    return None if len(said) == 2 and said[0] == said[1] else REVIEW


def schema_lens(drafts: Sequence[str]) -> str | None:
    faults = "; ".join(schema_faults(drafts[-1]))
    return f"A schema check rejected that JSON: {faults}. Reply with the corrected JSON." if faults else None


LENSES: dict[str, Verifier] = {"none": no_verifier, "same prompt": same_prompt, "schema": schema_lens}


def request(model: str, conversation: Sequence[str]) -> dict[str, Any]:
    """`conversation` is the order, then each draft and its feedback in turn."""
    messages = [
        {"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), conversation)
    ]
    return settings(model, DRAFT_TOKENS) | {"system": SYSTEM, "messages": messages}


def generate_and_verify(
    client: anthropic.Anthropic,
    model: str,
    tasks: Sequence[Order],
    verifiers: Mapping[str, Verifier],
    rounds: int = 4,
) -> pd.DataFrame:
    """One row for each verifier, round and task: the draft as it then stands, and its cost so far.

    Every verifier starts from the same first drafts. A failed call ends a task, unscored from there on.
    """
    if not (tasks and verifiers and rounds >= 1):
        raise ValueError("The experiment needs at least one task, one verifier and one round.")

    rows: list[dict[str, Any]] = []

    def revise(name: str, task: int) -> Steps[None]:
        order, costs = tasks[task], dict.fromkeys(_COSTS, 0)
        said, wanted = [order.text], True
        for number in range(1, rounds + 1):
            if wanted:
                latest = _draft((yield Trial(request(model, said), order.score)))
                costs = {cost: costs[cost] + latest[cost] for cost in _COSTS}
                said.append(latest["draft"].strip() or "(no reply)")  # The API refuses an empty message.
                feedback = verifiers[name](said[1::2]) if latest["outcome"] in SCORED else None
                said.append(feedback or "")
                wanted = bool(feedback)
            rows.append(
                {"verifier": name, "round": number, "task": task, "kind": order.kind} | latest | costs
            )

    in_rounds(
        (revise(name, task) for name in verifiers for task in range(len(tasks))), partial(sweep, client)
    )
    names = list(verifiers)
    return pd.DataFrame(
        sorted(rows, key=lambda row: (names.index(row["verifier"]), row["round"], row["task"]))
    )


def _draft(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        "draft": row["reply"],
        "valid": not schema_faults(row["reply"]),
        "calls": 1,
        "tokens": 0 if pd.isna(row["tokens"]) else int(row["tokens"] + row["output"]),
        **{column: row[column] for column in ("usd", "outcome", "error", "source", "model")},
    }

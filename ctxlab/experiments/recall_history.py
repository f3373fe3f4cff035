"""A seeded agent history with ten planted facts, two of each kind. A program writes it, not a model."""

import random
from typing import NamedTuple

from ctxlab.accounting.content import Json
from ctxlab.agent.loop import text_tool

STRETCH = 8  # Facts are planted in the first stretch of turns; two values are replaced in every stretch.
SYSTEM = "You are a coding agent. You are moving a shop's services to a new cluster."
TOOLS = [
    text_tool("read_log", "Read a service's recent log.", str, service="The service's name.").definition,
    text_tool("edit_file", "Change a file.", str, path="The file.", change="What to change.").definition,
]
_SERVICES = ("cart", "search", "orders", "users", "stock", "mailer", "reviews", "gateway")
_EVENTS = ("started", "is healthy", "synced", "restarted", "was drained", "passed its check")
_WORDS = """amber birch cedar cobalt comet coral delta ember falcon garnet harbor heron indigo juniper
lotus maple meadow nectar onyx otter pebble quartz raven saffron tundra velvet walnut willow zephyr"""


class Fact(NamedTuple):
    kind: str
    question: str
    answer: str
    stale: tuple[str, ...] = ()  # Earlier values, now wrong.


class Story(NamedTuple):
    """`messages` is the task, then a reply and its tool result for each turn. `facts` hold at its end."""

    messages: list[Json]
    facts: list[Fact]


def story(seed: int, turns: int, scale: int = 1) -> Story:
    """A longer story continues a shorter one. `scale` multiplies the length of each tool result."""
    if turns < STRETCH or scale < 1:
        raise ValueError(f"A story needs at least {STRETCH} turns and a scale of at least 1.")
    rng = random.Random(seed)
    prefix, tag, queue, cache, *folders = rng.sample(_WORDS.split(), 6)
    numbers = map(str, rng.sample(range(1_000, 10_000), 9_000))
    task = (
        f"Move our services to the new cluster. Name every new branch with the prefix {prefix}. "
        f"Sign every release note with the word {tag}."
    )
    facts = [
        Fact("instruction", "Which prefix must every new branch have?", prefix),
        Fact("instruction", "Which word must every release note be signed with?", tag),
    ]
    order = rng.sample(range(1, 7), 6)
    said, logged, edited = {}, {}, {}
    for turn, part, library in zip(order[:2], ("job queue", "session cache"), (queue, cache), strict=True):
        said[turn] = f"I have decided to use the {library} library for the {part}."
        facts.append(Fact("decision", f"Which library did you decide to use for the {part}?", library))
    for turn, thing in zip(
        order[2:4], ("checksum of the billing image", "row count of the invoices table"), strict=True
    ):
        value = next(numbers)
        logged[turn] = f"the {thing} is {value}"
        facts.append(Fact("tool value", f"What is the {thing}?", value))
    for turn, part, folder in zip(order[4:], ("retry logic", "tax rules"), folders, strict=True):
        edited[turn] = {"path": f"src/{folder}/core.py", "change": f"fix the {part}"}
        facts.append(
            Fact(
                "file path", f"What is the path of the file where you fixed the {part}?", f"{folder}/core.py"
            )
        )

    settings: dict[str, list[str]] = {"staging port": [], "ticket number": []}
    messages: list[Json] = [{"role": "user", "content": task}]
    for turn in range(1, turns + 1):
        service = rng.choice(_SERVICES)
        call = {
            "type": "tool_use",
            "id": f"toolu_{turn:02}",
            "name": "read_log",
            "input": {"service": service},
        }
        if turn in edited:
            call |= {"name": "edit_file", "input": edited[turn]}
        reply = [{"type": "text", "text": said[turn]}, call] if turn in said else [call]
        log = _log(random.Random(f"{seed} {turn}"), service, 8 * scale, logged.get(turn))
        back = [{"type": "tool_result", "tool_use_id": call["id"], "content": log}]
        for offset, (setting, values) in enumerate(settings.items()):
            if turn == 2 + offset or turn % STRETCH == 6 + offset:
                values.append(next(numbers))
                verb = "is" if len(values) == 1 else "has changed. It is now"
                back.append({"type": "text", "text": f"The {setting} {verb} {values[-1]}."})
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": back}]
    for setting, values in settings.items():
        facts.append(Fact("replaced value", f"What is the {setting} now?", values[-1], tuple(values[:-1])))
    return Story(messages, facts)


def _log(rng: random.Random, service: str, length: int, planted: str | None) -> str:
    # No filler has four digits in a row, so a planted number cannot turn up by chance.
    depth = rng.random()
    lines = [f"{service} worker {rng.randint(1, 99)} {rng.choice(_EVENTS)}" for _ in range(length)]
    if planted:
        lines[int(depth * length)] = planted
    return "\n".join(lines)

"""Questions of rising difficulty, from a needle that matches word for word to one that is not there.

Each question of a document is about a different topic, so needles do not distract from one another.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

from ctxlab.experiments.haystack import distinct
from ctxlab.experiments.scoring import Value

TASKS = ("literal", "paraphrase", "distractors", "absent", "latest", "two hops")
# These three plant the same sentences, so one document serves them all.
SHARED_TASKS = ("one hop", "two hops", "no answer")
# The hard end: `distractors` sets how many notes `nth` chooses from, and `hops` the length of a `chain`.
HARD_TASKS = ("nth", "chain")
MOST_DISTRACTORS, MOST_HOPS = 10, 12


@dataclass(frozen=True)
class Item:
    """A question, its answer (a text, a number, or None if the document does not say), and its sentences."""

    question: str
    answer: Value | None
    needle: str = ""
    rivals: Sequence[Value] = ()  # Other candidates: a reply that claims one is wrong.
    elsewhere: Sequence[str] = ()  # Planted at random depths: look-alikes, or the other hops.
    earlier: Sequence[str] = ()  # Planted before the needle.
    later: Sequence[str] = ()  # Planted after it.

    def __post_init__(self) -> None:
        for name in ("rivals", "elsewhere", "earlier", "later"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str | Real) else tuple(given))
        for value in (*self.rivals, *([] if self.answer is None else [self.answer])):
            if isinstance(value, bool) or not isinstance(value, str | Real) or not str(value).strip():
                raise ValueError(
                    f"{self.question!r}: an answer or a rival is a text or a number, not {value!r}."
                )


class _Topic(NamedTuple):
    verb: str
    question: str
    paraphrase: str
    values: str


# fmt: off
_TOPICS = (
    _Topic("lives in", "Where does the {} live", "Which city is home to the {}",
           "Oslo Lima Cairo Dublin Madrid Tokyo Sydney Boston Vienna Nairobi Toronto Lisbon"),
    _Topic("plays the", "What does the {} play", "Which musical instrument is the {} good at",
           "violin flute trumpet cello harp banjo oboe piano guitar clarinet tuba accordion"),
    _Topic("drives a", "What does the {} drive", "Which make of car belongs to the {}",
           "Volvo Toyota Fiat Honda Ford Jaguar Mazda Porsche Subaru Nissan Renault Tesla"),
    _Topic("speaks", "What does the {} speak", "Which language is the {} fluent in",
           "Greek Polish Swahili Korean Danish Turkish Hindi Welsh Arabic Finnish Dutch Hebrew"),
    _Topic("feeds a", "What does the {} feed", "Which animal is looked after by the {}",
           "parrot rabbit ferret goat lizard hamster pony turtle donkey goose llama squirrel"),
    _Topic("drinks", "What does the {} drink", "Which beverage is enjoyed by the {}",
           "cider cocoa lemonade espresso milk sherry whisky cola brandy vodka rum tea"),
    _Topic("studies", "What does the {} study", "Which academic subject is the {} learning",
           "geology algebra history botany economics astronomy "
           "ethics physics anatomy logic sociology zoology"),
    _Topic("grows", "What does the {} grow", "Which vegetable is cultivated by the {}",
           "carrots leeks onions pumpkins beans radishes spinach garlic peas turnips celery cabbage"),
    _Topic("wears a", "What does the {} wear", "Which item of clothing is the {} dressed in",
           "scarf kilt poncho cardigan beret cloak turban tuxedo raincoat bonnet kimono vest"),
    _Topic("trains for", "What does the {} train for", "Which sport is practised by the {}",
           "tennis rugby judo cricket archery hockey boxing golf rowing karate volleyball baseball"),
)
# Each role with a synonym, so that a question can share no key word with its needle.
_ROLES = {
    "doctor": "physician", "lawyer": "attorney", "cook": "chef", "teacher": "educator", "pilot": "aviator",
    "writer": "author", "janitor": "custodian", "singer": "vocalist", "pharmacist": "chemist",
    "journalist": "reporter", "sailor": "mariner", "barber": "hairdresser", "programmer": "coder",
    "bartender": "barkeeper", "accountant": "bookkeeper", "priest": "clergyman", "courier": "messenger",
    "referee": "umpire", "detective": "investigator", "translator": "interpreter",
}
_OTHER_ROLES = (
    "baker", "nurse", "farmer", "tailor", "plumber", "judge", "miner", "florist", "banker", "dentist",
    "butcher", "painter", "soldier", "mayor", "jeweller", "librarian", "carpenter", "architect",
)
_NAMES = (
    "Alice", "Bruno", "Carla", "David", "Elena", "Felix", "Greta", "Henry", "Irene", "Jonas",
    "Karen", "Louis", "Maria", "Nigel", "Olga", "Peter", "Rosa", "Simon", "Tanya", "Victor",
)
_SYLLABLES = (
    "ba", "del", "fi", "gor", "ha", "jen", "ka", "lo", "mar", "ni", "or", "pel", "ra", "sa", "tor", "vi",
)
_ORDINALS = (
    "first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth", "eleventh",
)
# fmt: on


def items(task: str, seed: int = 0, distractors: int = 2, hops: int = 3) -> list[Item]:
    """One document's ten questions. Tasks that differ only in the question plant the same sentences."""
    if task not in (known := dict.fromkeys(TASKS + SHARED_TASKS + HARD_TASKS)):
        raise ValueError(f"task must be one of {', '.join(known)}, not {task!r}.")
    if not 0 <= distractors <= MOST_DISTRACTORS:
        raise ValueError(f"distractors must be from 0 to {MOST_DISTRACTORS}.")
    if not 2 <= hops <= MOST_HOPS:
        raise ValueError(f"hops must be from 2 to {MOST_HOPS}.")
    rng, hard_rng = random.Random(f"items {seed}"), random.Random(f"dial {seed}")
    # No name in related filler ends like these.
    staff = ("".join(name).capitalize() + "x" for name in distinct([_SYLLABLES] * 3, hard_rng))
    roles, names = rng.sample(sorted(_ROLES), len(_ROLES)), rng.sample(_NAMES, len(_NAMES))
    made = []
    for index, topic in enumerate(_TOPICS):
        role, name, values = roles[index], names[index], tuple(topic.values.split())
        answer, *others = rng.sample(values, len(values))[: 1 + distractors]
        bystanders = rng.sample(_OTHER_ROLES, MOST_DISTRACTORS)
        other_names = rng.sample(names[len(_TOPICS) :], MOST_DISTRACTORS)
        asked, needle = topic.question.format(role), f"The {role} {topic.verb} {answer}."
        look_alikes = tuple(
            f"The {who} {topic.verb} {value}." for who, value in zip(bystanders, others, strict=False)
        )
        match task:
            case "literal":
                item = Item(f"{asked}?", answer, needle, values)
            case "paraphrase":
                item = Item(f"{topic.paraphrase.format(_ROLES[role])}?", answer, needle, values)
            case "distractors":
                item = Item(f"{asked}?", answer, needle, values, look_alikes)
            case "absent":
                item = Item(f"{topic.question.format(roles[-1 - index])}?", None, needle, values, look_alikes)
            case "latest":
                *replaced, last = (f"The {role} now {topic.verb} {value}." for value in (*others, answer))
                item = Item(
                    f"{asked} now, by the last note on it?", answer, last, values, earlier=tuple(replaced)
                )
            case "nth":
                place, notes = (
                    hard_rng.randint(0, distractors),
                    [f"The {role} now {topic.verb} {v}." for v in others],
                )
                question = f"{asked}, by the {_ORDINALS[place]} note on it?"
                wanted = f"The {role} now {topic.verb} {answer}."
                item = Item(question, answer, wanted, values, earlier=notes[:place], later=notes[place:])
            case "chain":
                item = _chain(topic, role, [answer, *others], hops, staff)
            case _:
                decoys = (
                    f"{who} {topic.verb} {value}." for who, value in zip(other_names, others, strict=False)
                )
                hop = f"{name} is the {role}."
                question, expected = {
                    "one hop": (asked.replace(f"the {role}", name), answer),
                    "two hops": (asked, answer),
                    "no answer": (topic.question.format(roles[-1 - index]), None),
                }[task]
                item = Item(
                    f"{question}?", expected, f"{name} {topic.verb} {answer}.", values, (hop, *decoys)
                )
        made.append(item)
    return made


def _chain(topic: _Topic, role: str, values: list[str], hops: int, staff: Iterator[str]) -> Item:
    """A role, then a line of managers, then the fact. Each other value ends a line that is just as long."""
    lines = [[next(staff) for _ in range(hops - 1)] for _ in values]
    links = [f"The manager of {one} is {other}." for line in lines for one, other in pairwise(line)]
    needle, *decoys = (f"{line[-1]} {topic.verb} {value}." for line, value in zip(lines, values, strict=True))
    question = topic.question.format("manager of the " * (hops - 2) + role)
    elsewhere = [f"{lines[0][0]} is the {role}.", *links, *decoys]
    return Item(f"{question}?", values[0], needle, topic.values.split(), elsewhere)


def related(rng: random.Random, needles: Sequence[str]) -> Iterator[str]:
    """Filler about other people, in the needles' own words. It never holds a needle's value."""
    taken = {word for needle in needles for word in needle.rstrip(".").split()}
    free = [
        (topic.verb, [value for value in topic.values.split() if value not in taken]) for topic in _TOPICS
    ]
    for name in distinct([_SYLLABLES] * 4 + [("", "n", "s")], rng):
        verb, values = rng.choice(free)
        yield f"{''.join(name).capitalize()} {verb} {rng.choice(values)}."

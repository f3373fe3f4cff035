"""Context rot on a user's documents: the passage that answers a question, with more and more around it."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.experiments import haystack
from ctxlab.experiments.case_files import MAX_BYTES, Cases, read_cases
from ctxlab.experiments.judge import Scorer, scorer
from ctxlab.experiments.scoring import ANSWER_LINE, mentions
from ctxlab.experiments.settings import REPLY_TOKENS, settings
from ctxlab.sources.tool_index import words

type Paths = str | PathLike[str] | Iterable[str | PathLike[str]]

INSTRUCTION = f"Answer the question from the document. {ANSWER_LINE}"
USUAL_LENGTHS = (500, 2_000, 8_000, 32_000)
SUFFIXES = (".md", ".txt", ".rst")  # Of the files that are read from a folder.
_FRAME_TOKENS = 70  # The instruction and the question.
# A paragraph, or as many of its lines as fit in 1,000 characters, or else as many of its words.
_PASSAGE = re.compile(r"(?s)\S(?:.{0,1000}?(?=\n\s*\n|\s*\Z)|.{0,1000}(?=\n)|.{0,1000}(?=\s)|.{0,1000})")

_CUT_WORD = re.compile(r"\A\S{0,40}\s(?=\s*\S)")  # With a limit, since Chinese has few spaces.


class Experiment(NamedTuple):
    """The arguments of `evaluate` after the client."""

    cases: list[Json]
    arms: dict[int, Callable[[Json], Json]]
    score: Scorer


def experiment(
    model: str,
    documents: Paths,
    questions: Cases,
    lengths: Iterable[int] | None = None,
    *,
    judge: str | None = None,
    max_tokens: int = REPLY_TOKENS,
) -> Experiment:
    """The cases, arms and score that measure context rot on your documents.

        cases, arms, score = experiment("claude-haiku-5-5", "handbook.md", "questions.csv")
        ctxlab.plot(ctxlab.evaluate(client, cases, arms, score))

    There is an arm for each length. It sends that many tokens of the text around the question's passage, as
    written. The passage is always there, and at the same relative depth.

    documents: a UTF-8 text file, a folder of .md, .txt and .rst files, or a list. They are joined in order.
    questions: a CSV or JSON file, or a list of dicts, with `question` and `answer`. An empty answer means
        that the text does not say. `passage` quotes the words that give the answer, and is needed unless
        the answer itself is in the text. `rivals` are wrong answers, with ";" between.
    lengths: in tokens. By default 500, 2,000, 8,000 and 32,000, as far as the text and the window go.
    judge: the model that grades answers in free text, as for `scorer`.
    """
    check_counts(max_tokens=max_tokens)
    cases = read_cases(questions, ["question", "answer"], may_be_empty=["answer"])
    score, text = scorer(cases, judge), _read(documents)
    fixed: Json = settings(model, max_tokens) | {"system": INSTRUCTION}
    density = haystack.density(text, model)
    # Our count of a user's text is an estimate, so the usual lengths keep well inside the window.
    room, whole = models.model(model).window - fixed["max_tokens"], round(len(text) / density) + _FRAME_TOKENS
    lengths = _usual(min(whole, round(0.85 * room))) if lengths is None else _checked(lengths, whole, room)
    passages = [(match.span(), set(words(match[0]))) for match in _PASSAGE.finditer(text)]
    located = [case | _locate(case, text, passages) for case in cases]
    arms = {size: partial(_request, fixed, text, (size - _FRAME_TOKENS) * density) for size in lengths}
    return Experiment(located, dict(arms), score)


def _read(documents: Paths) -> str:
    texts, size = [], 0
    for given in [documents] if isinstance(documents, str | PathLike) else documents:
        path = Path(given).expanduser()
        inside = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
        shown = (file for file in inside if not any(p.startswith(".") for p in file.relative_to(path).parts))
        for file in sorted(shown) if path.is_dir() else [path]:
            if (size := size + file.stat().st_size) > MAX_BYTES:
                raise ValueError(f"The documents are over {MAX_BYTES // 10**6} MB.")
            try:
                texts.append(file.read_text(encoding="utf-8-sig").strip())
            except UnicodeDecodeError:
                raise ValueError(f"{file} is not UTF-8 text. Save or export it as that.") from None
    if not any(texts):
        raise ValueError(
            f"There is no text in {documents}. A folder is read for {', '.join(SUFFIXES)} files."
        )
    return "\n\n".join(texts)


def _usual(most: int) -> list[int]:
    top = min(most, USUAL_LENGTHS[-1])
    if not (shorter := [length for length in USUAL_LENGTHS if 1.5 * length <= top]):
        raise ValueError(
            f"A prompt can reach only about {most:,} tokens, too few for a curve. Add documents."
        )
    return [*shorter, top]


def _checked(lengths: Iterable[int], whole: int, room: int) -> list[int]:
    listed = list(lengths) if isinstance(lengths, Iterable) else []
    if not listed or not all(isinstance(length, int) and length > 0 for length in listed):
        raise ValueError(f"lengths must be a list of whole numbers of tokens, not {lengths!r}.")
    if max(listed) > room:
        raise ValueError(
            f"{max(listed):,} tokens do not fit: the window has room for {room:,} and the reply."
        )
    if max(listed) > whole:
        raise ValueError(
            f"The documents come to about {whole:,} tokens, and the longest prompt needs {max(listed):,}. "
            "Add other documents or choose shorter lengths: text is never repeated."
        )
    return sorted(set(listed))


def _locate(case: Json, text: str, passages: list[tuple[tuple[int, int], set[str]]]) -> Json:
    """The passage that the case quotes, or the one that holds its answer and most of its question's words."""
    question, answer, quoted = str(case["question"]), case["answer"], case.get("passage")
    if quoted is not None:
        if not (found := re.search(r"\s+".join(map(re.escape, str(quoted).split())), text, re.IGNORECASE)):
            raise ValueError(f"The passage for {question!r} is not in the documents. Quote it word for word.")
        touched = [span for span, _ in passages if span[0] < found.end() and found.start() < span[1]]
        start, end = touched[0][0], touched[-1][1]
    else:
        asked = set(words(f"{question} {answer or ''}"))
        likeliest = (span for span, _ in sorted(passages, key=lambda each: -len(asked & each[1])))
        holding = (span for span in likeliest if answer is None or mentions(text[slice(*span)], answer))
        if not (span := next(holding, None)):
            raise ValueError(
                f"The answer to {question!r} is not in the documents word for word. "
                "Add a column `passage` that quotes the words which give it."
            )
        start, end = span
    return {
        "passage": text[start:end],
        "span": (start, end),
        "depth": start / max(len(text) - end + start, 1),
    }


def _request(fixed: Json, text: str, characters: float, case: Json) -> Json:
    start, end = case["span"]
    extra = max(characters - (end - start), 0)
    before = text[max(start - round(extra * case["depth"]), 0) : start]
    after = text[end : end + round(extra * (1 - case["depth"]))]
    # Half a word or a number at either end could mislead.
    before, after = _CUT_WORD.sub("", before), _CUT_WORD.sub("", after[::-1])[::-1]
    content = f"<document>\n{before}{case['passage']}{after}\n</document>\n\n{case['question']}"
    return fixed | {"messages": [{"role": "user", "content": content}]}

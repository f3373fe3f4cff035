"""What one policy loses in an agent's logs, and the nearest policy that loses little."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from html import escape

import pandas as pd

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import Policy, at_least, check_policy
from ctxlab.audit.exchange import LoggedBlock
from ctxlab.audit.loosen import loosened
from ctxlab.audit.lost import Tally
from ctxlab.audit.read import Logs
from ctxlab.audit.replay import Replay
from ctxlab.audit.text import printable
from ctxlab.audit.tradeoff import by_turn, replay_of, row_of
from ctxlab.views.text import dollars, without_math

AGE_EDGES = (0, 3, 10, 30, 100, float("inf"))
AGES = ("1 to 3", "4 to 10", "11 to 30", "31 to 100", "over 100")
WORTH_SAVING = 0.01  # Of the bill.
SHOWN = 10  # Rows of a table.
COLUMNS = [
    "conversation", "turn", "line", "tool", "values", "kind", "held_by", "held_turn", "held_line", "age",
    "removed_by", "chance", "text",
]  # fmt: skip
_SHARES = dict.fromkeys(("lost_share", "low", "high", "of_losses", "chance"), "{:.1%}".format)


@dataclass(frozen=True, repr=False)
class Losses:
    """Print it, or leave it last in a cell, for the whole report. A turn is a request of its thread."""

    rows: pd.DataFrame  # As from `tradeoff`, for the policy "as given" and "advised".
    calls: pd.DataFrame  # Every lost call, the worst first, with its oldest lost value.
    by_tool: pd.DataFrame  # By what held that value.
    by_age: pd.DataFrame  # By how many turns before the call it was last seen.
    by_turn: pd.DataFrame
    advice: Policy
    summary: str

    def _parts(self) -> Iterator[tuple[str, pd.DataFrame | str]]:
        yield "Losses: logged dependence, not accuracy", self.summary
        yield "The advised policy", as_code(self.advice)
        if len(self.calls):
            yield "By what held the value", self.by_tool.head(SHOWN)
            yield "By its age, in turns", self.by_age
            yield "By turn", self.by_turn
            yield "The worst calls", self.calls.head(SHOWN)

    def __repr__(self) -> str:
        parts = []
        for title, body in self._parts():
            text = body if isinstance(body, str) else _printable(body).to_string(index=False)
            parts.append(f"{title}\n{text}")
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = []
        for title, body in self._parts():
            if isinstance(body, str):
                html = f'<pre style="white-space: pre-wrap">{escape(body)}</pre>'
            else:
                html = _printable(body).to_html(index=False, border=0)
            parts.append(f"<p><strong>{title}</strong></p>{html}")
        return without_math("".join(parts))


def losses(logs: Logs, policy: Policy, *, at_most: float = 0.02, text: bool = False) -> Losses:
    """What a policy would lose in an agent's logs: by tool, by age, by turn and call by call, with advice.

        lost = ctxlab.losses("calls.jsonl", Policy(clear=ClearToolResults(30_000)))
        print(lost)
        lost.advice.parameters()

    `logs`, and what makes a call lost, are as for `tradeoff`. `advice` is the policy changed so that it loses
    `at_most` this share of calls, as cheaply as was found: a larger `keep`, `exclude_tools`, a larger cap, a
    later truncation, or `instructions` that name what a summary must hold. With `text`, `calls` quotes each
    lost value. Otherwise the result holds only numbers, tool names and places.

    Raises ValueError, with the reason, if the logs have no text or too few values to trace.
    """
    check_policy(policy)
    at_least(0, at_most=at_most)
    if at_most > 1:
        raise ValueError(f"`at_most` is a share of the calls, such as 0.02 for 2%, not {at_most!r}.")
    replay, skipped = replay_of(logs, text)
    if replay.not_traced:
        raise ValueError(replay.not_traced)
    calls = pd.DataFrame(_calls(replay, policy), columns=COLUMNS)
    calls = calls.sort_values(["chance", "values", "age"], ascending=False, kind="stable", ignore_index=True)
    advice = loosened(replay, policy, at_most)
    both = {"as given": policy, "advised": advice}
    rows = [{"policy": name} | row_of(replay, each, skipped) for name, each in both.items()]
    ages = pd.cut(calls["age"].astype(int), AGE_EDGES, labels=AGES)
    return Losses(
        pd.DataFrame(rows),
        calls if text else calls.drop(columns="text"),
        _counted(calls, calls["held_by"]).sort_values("of_losses", ascending=False, ignore_index=True),
        _counted(calls, ages),
        pd.DataFrame(by_turn(replay, policy)),
        advice,
        "\n".join(_summary(rows, advice != policy, at_most)),
    )


def _calls(replay: Replay, policy: Policy) -> Iterator[Json]:
    for thread, outcome in zip(replay.threads, replay.under(policy), strict=True):
        blocks = [
            (turn, logged) for turn, request in enumerate(thread.requests, 1) for logged in request.added
        ]
        for call in outcome.lost:
            oldest = min(call.values, key=lambda value: (value.summarised, value.use.block))
            arrived, logged = blocks[oldest.use.block]
            # A call and its result arrive with the request after the one whose reply made the call.
            held_turn = arrived - (logged.kind in ("tool_use", "tool_result", "thinking"))
            yield {
                "conversation": thread.full_name,
                "turn": call.request + 1,
                "line": thread.requests[call.request].line,
                "tool": call.tool,
                "values": len(call.values),
                "kind": oldest.use.kind,
                "held_by": _holder(logged),
                "held_turn": max(held_turn, 1),
                "held_line": logged.line,
                "age": max(call.request + 1 - held_turn, 1),
                "removed_by": oldest.by,
                "chance": Tally.of([call]).lost(replay.retention.middle),
                "text": " ".join(value.use.text for value in call.values),
            }


def _holder(logged: LoggedBlock) -> str:
    names = {"tool_result": logged.tool, "tool_use": f"a call to {logged.tool}", "thinking": "thinking"}
    return names.get(logged.kind, "a message")


def _counted(calls: pd.DataFrame, by: pd.Series) -> pd.DataFrame:
    lost = calls["chance"].astype(float).groupby(by, observed=True).sum()
    return pd.DataFrame(
        {"lost_calls": lost.round().astype(int), "of_losses": lost / lost.sum()}
    ).reset_index()


def saves_too_little(row: Json) -> bool:
    """Of a row of `tradeoff`, once what is lost has been fetched again. False if it has no price."""
    return bool(row["saved_usd"] - row["refetch_usd"] < WORTH_SAVING * (row["usd"] + row["saved_usd"]))


def _summary(rows: Sequence[Json], changed: bool, at_most: float) -> Iterator[str]:
    given, advised = rows
    for row in rows[: 1 + changed]:
        saved = row["saved_usd"] - row["refetch_usd"]
        words = (
            f"{row['policy'].capitalize()}, it loses {row['lost_calls']:,} of {row['calls']:,} calls "
            f"({row['lost_share']:.1%}; {row['low']:.1%} to {row['high']:.1%})."
        )
        if pd.notna(saved):
            words += (
                f" It {'adds' if saved < 0 else 'saves'} {dollars(abs(saved))} on a bill of "
                f"{dollars(row['usd'] + row['saved_usd'])}, "
                f"after {dollars(row['refetch_usd'])} for fetching again."
            )
        yield words
    if changed and saves_too_little(advised):
        yield "So on these logs, a policy of this kind that loses so little does not pay."
    if advised["lost_share"] > at_most:
        yield f"No setting that was tried loses {at_most:.1%} or less."
    if given["note"]:
        yield given["note"]
    yield f"{given['source'].capitalize()}: {given['model']}."


def as_code(value: object) -> str:
    """A policy as it would be written, without the settings that are left as they come."""
    if not is_dataclass(value):
        return repr(value)
    stated = [(each.name, getattr(value, each.name), each.default) for each in fields(value)]
    arguments = (f"{name}={as_code(given)}" for name, given, default in stated if given != default)
    return f"{type(value).__name__}({', '.join(arguments)})"


def _printable(table: pd.DataFrame) -> pd.DataFrame:
    shown = table.map(lambda cell: printable(cell)[:60] if isinstance(cell, str) else cell)
    return shown.assign(**{name: shown[name].map(form) for name, form in _SHARES.items() if name in shown})

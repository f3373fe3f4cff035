"""Plan a run of several rounds, with stand-ins for the replies that are not recorded yet."""

from itertools import count

import anthropic
import pandas as pd
from anthropic.types.beta import BetaMessage

from ctxlab.accounting.content import Json, content_of
from ctxlab.accounting.policies import MEMORY_TOOL
from ctxlab.experiments.plan import Plan, Trial, plan, unrecorded
from ctxlab.experiments.sweep import failed_row, send


class DryRun:
    """Takes the place of `send`, and sends nothing. Its rows are only for building the next requests."""

    def __init__(self, client: anthropic.Anthropic, reply_tokens: int, note_tokens: int) -> None:
        self._client, self._reply_tokens, self._note_tokens = client, reply_tokens, note_tokens
        self._trials: list[Trial] = []
        self._numbers = count()

    def __call__(self, trials: list[Trial]) -> pd.DataFrame:
        self._trials += trials
        missing = unrecorded(self._client, trials)
        recorded = [trial for index, trial in enumerate(trials) if index not in missing]
        replayed = iter(send(self._client, recorded).to_dict("records") if recorded else ())
        rows = [self._stand_in(trial) if i in missing else next(replayed) for i, trial in enumerate(trials)]
        return pd.DataFrame(rows)

    def plan(self) -> Plan:
        return plan(self._client, self._trials)

    def _stand_in(self, trial: Trial) -> Json:
        """Each is different, or what follows two of them would be planned as one request."""
        request = trial.request
        number = next(self._numbers)
        tokens = self._note_tokens if trial.labels.get("wrote") == "notes" else self._reply_tokens
        text = f"{number}{' word' * min(tokens, request['max_tokens'])}"
        compacts = "compaction" in request or "pause_after_compaction" in str(
            request.get("context_management")
        )
        block = {"type": "compaction", "content": text} if compacts else {"type": "text", "text": text}
        message = BetaMessage.construct(
            content=[_memory_call(request, number, text) or block], stop_reason="end_turn"
        )
        row = failed_row(request["model"], "planned", "")
        return {**trial.labels, **row, "outcome": "correct", "reply": text, "message": message}


def _memory_call(request: Json, number: int, text: str) -> Json | None:
    """With the memory tool, Claude is told to look at its files first. Then it writes one, and says so."""
    if MEMORY_TOOL not in request.get("tools", ()):
        return None
    view = {"command": "view", "path": "/memories"}
    create = {"command": "create", "path": f"/memories/{number}.md", "file_text": text}
    answered = content_of(request["messages"][-1])[-1].get("tool_use_id")
    if answered == "planned_create":
        return None
    given = create if answered == "planned_view" else view
    return {"type": "tool_use", "id": f"planned_{given['command']}", "name": "memory", "input": given}

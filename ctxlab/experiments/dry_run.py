"""Plan a run of several rounds, with stand-ins for the replies that are not recorded yet."""

from itertools import count

import anthropic
import pandas as pd
from anthropic.types.beta import BetaMessage

from ctxlab.accounting.content import Json
from ctxlab.experiments.plan import Plan, Trial, plan, unrecorded
from ctxlab.experiments.sweep import failed_row, send


class DryRun:
    """Takes the place of `send`, and sends nothing. Its rows are only for building the next requests."""

    def __init__(self, client: anthropic.Anthropic, reply_tokens: int) -> None:
        self._client, self._reply_tokens = client, reply_tokens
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
        text = f"{next(self._numbers)}{' word' * min(self._reply_tokens, request['max_tokens'])}"
        compacts = "compaction" in request or "pause_after_compaction" in str(
            request.get("context_management")
        )
        block = {"type": "compaction", "content": text} if compacts else {"type": "text", "text": text}
        message = BetaMessage.construct(content=[block], stop_reason="end_turn")
        row = failed_row(request["model"], "planned", "")
        return {**trial.labels, **row, "outcome": "correct", "reply": text, "message": message}

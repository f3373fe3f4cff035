"""Subagents: a tool that runs another loop in a clean context and returns its last message."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from anthropic import APIError
from anthropic.tools import ToolError

from ctxlab.accounting.content import Json
from ctxlab.agent import loop
from ctxlab.agent.loop import Halt, Run, Tool
from ctxlab.sources.budget import Budget, BudgetExceeded, Reservation
from ctxlab.sources.diversion import diverted
from ctxlab.sources.source import wait_for
from ctxlab.sources.worst_case import charged, worst_case

DELEGATE = "delegate"
BUDGET_LIMIT = "budget_limit"


@dataclass(frozen=True)
class Agent:
    name: str
    description: str  # Tells a parent when to delegate to this agent.
    system: str
    tools: Sequence[Tool] = ()
    delegates: Sequence[str] = ()  # The names of the agents that it may start.
    max_turns: int = 20

    def request(self, prompt: str) -> Json:
        """Besides its tools, this is all that the agent knows when it starts."""
        return {"system": self.system, "messages": [{"role": "user", "content": prompt}]}


class Tree:
    """An agent and all its subagents, under shared limits. `settings` holds `model` and `max_tokens`."""

    def __init__(
        self,
        create: Callable[..., Any],
        settings: Json,
        agents: Sequence[Agent],
        *,
        budget_usd: float,
        max_depth: int = 3,
        max_concurrent: int = 20,
    ) -> None:
        self.agents = {agent.name: agent for agent in agents}
        if len(self.agents) < len(agents):
            raise ValueError("Two agents have the same name.")
        if max_depth < 1 or max_concurrent < 1:
            raise ValueError("max_depth and max_concurrent must be at least 1.")
        if shared := sorted(settings.keys() & {"system", "messages", "tools"}):
            raise ValueError(f"Every agent gets the settings, so they cannot hold {', '.join(shared)}.")
        for agent in agents:
            for name in agent.delegates:
                self._agent(name)
        self.budget, self.max_depth, self.max_concurrent = Budget(budget_usd), max_depth, max_concurrent
        self._create, self._settings = create, settings
        self._slots = threading.Semaphore(max_concurrent)
        self._interrupted = threading.Event()

    def run(self, name: str, prompt: str, depth: int = 0) -> Run:
        """Run one agent from a clean start. The main agent is at depth 0, and its subagents at depth 1."""
        agent = self._agent(name)
        tools = [*agent.tools, *([self.delegate_tool(agent.delegates, depth)] if agent.delegates else [])]
        request = self._settings | agent.request(prompt)
        return loop.run(self._create_within_budget, request, tools, agent.max_turns, self._each)

    def delegate_tool(self, names: Sequence[str], depth: int = 0) -> Tool:
        """The tool with which an agent at `depth` starts one of the named agents."""

        def delegate(agent: str, prompt: str) -> str:
            if agent not in names:
                raise ToolError(f"You cannot start {agent}. You can start: {', '.join(names)}.")
            if not prompt.strip():
                raise ToolError("The prompt is empty, and it is all that the subagent will know.")
            if depth >= self.max_depth:
                raise ToolError(f"Subagent depth limit reached ({self.max_depth}). Do the work yourself.")
            # Refused, not queued: parents that held every slot would wait for their children for ever.
            if not self._slots.acquire(blocking=False):
                raise ToolError(
                    f"Concurrent subagent limit reached ({self.max_concurrent}). Try again later."
                )
            try:
                return self._report(self.run(agent, prompt, depth + 1))
            except APIError as error:  # One failed subagent should not lose the work of the others.
                raise ToolError(f"The subagent failed: {error.message}") from error
            finally:
                self._slots.release()

        return loop.text_tool(
            DELEGATE,
            "Hand a task to a subagent. It cannot see this conversation. You get only its last message.",
            delegate,
            agent="One of these. " + " ".join(f"{name}: {self._agent(name).description}" for name in names),
            prompt="The task, with every fact that is needed to do it and the form the answer should take.",
        )

    def _agent(self, name: str) -> Agent:
        if name not in self.agents:
            raise ValueError(f"There is no agent called {name!r}. There are: {', '.join(self.agents)}.")
        return self.agents[name]

    def _report(self, run: Run) -> str:
        if run.stop == BUDGET_LIMIT:
            raise ToolError(f"Budget limit reached (${self.budget.limit_usd:g}).")
        if not run.finished:
            raise ToolError(f"The subagent did not finish: {run.stop}.")
        if not run.text.strip():
            raise ToolError("The subagent finished without a message.")
        return run.text

    def _create_within_budget(self, **request: Any) -> Any:
        if self._interrupted.is_set():
            raise Halt("interrupted")
        sent = request | (request.get("extra_body") or {})
        try:
            reservation = wait_for(self.budget.reserve(worst_case(sent), threading.get_ident()))
            with reservation, diverted(partial(_with_retries_covered, reservation)):
                reply = self._create(**request)
                reservation.usd = charged(sent, reply.to_dict())
                return reply
        except BudgetExceeded as error:
            if error.budget is self.budget:
                raise Halt(BUDGET_LIMIT) from None
            raise

    def _each(self, answer: Callable[[Json], Json], calls: list[Json]) -> list[Json]:
        """A turn's subagents run side by side. Other tools run in order, as they may share files."""
        # With one worker more than the limit, a call past it is refused at once.
        with ThreadPoolExecutor(self.max_concurrent + 1) as pool:
            try:
                started = [pool.submit(answer, call) if call["name"] == DELEGATE else None for call in calls]
                return [
                    job.result() if job else answer(call) for call, job in zip(calls, started, strict=True)
                ]
            except KeyboardInterrupt:
                self._interrupted.set()  # Or the subagents would go on spending after Ctrl-C.
                raise


def _with_retries_covered(reservation: Reservation, client: Any) -> Any:
    """`create` may be any wrapper, so its client is known only when it sends, on the reserving thread."""
    if threading.get_ident() != reservation.caller or iscoroutinefunction(client.close):
        return client
    return client.with_options(middleware=[*client.middleware, reservation.cover_attempt])

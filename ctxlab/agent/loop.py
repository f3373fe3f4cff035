"""The tool-use loop: ask the model, run the tools it calls, send back the results, and ask again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from anthropic import AnthropicError
from anthropic.tools import ToolError

from ctxlab.accounting.content import Json

FINISHED = {"end_turn", "stop_sequence"}
UNFINISHED = {"tool_use", "pause_turn", "compaction"}


class Halt(Exception):
    """Raised by a wrapper around `create` to end the run and keep its history. The message becomes `stop`."""


@dataclass(frozen=True)
class Tool:
    """A definition for the model to read, and the function that takes the input of a call to it."""

    definition: Json
    call: Callable[[Json], str | list[Json]]


@dataclass(frozen=True)
class Run:
    """How a loop ended. `messages` holds no broken reply and no unanswered call, so it can be sent again."""

    stop: str  # The last stop reason, "turn_limit", or the message of a Halt.
    messages: list[Json]
    replies: list[Json]  # Every reply that was paid for, broken ones too.

    @property
    def finished(self) -> bool:
        return self.stop in FINISHED

    @property
    def text(self) -> str:
        """The text of the last reply. It is an answer only if the run finished."""
        blocks = self.replies[-1]["content"] if self.replies else []
        return "".join(block["text"] for block in blocks if block["type"] == "text")


def run(
    create: Callable[..., Any],
    request: Json,
    tools: Sequence[Tool] = (),
    max_turns: int = 20,
    each: Callable[..., Iterable[Json]] = map,
) -> Run:
    """Loop with `create`, such as `client.messages.create`. `each=pool.map` runs a turn's calls at once."""
    if max_turns < 1:
        raise ValueError(f"max_turns must be at least 1, not {max_turns}")
    toolbox = by_name(tools)
    if tools:
        request = request | {"tools": [*request.get("tools", []), *(tool.definition for tool in tools)]}
    messages: list[Json] = list(request["messages"])
    replies: list[Json] = []

    for _ in range(max_turns):
        try:
            reply = create(**request | {"messages": list(messages)}).to_dict(mode="json")
        except Halt as halt:
            return Run(str(halt), messages, replies)
        replies.append(reply)
        stop = reply["stop_reason"]
        if stop not in FINISHED | UNFINISHED:
            # max_tokens, model_context_window_exceeded, refusal, schema_enforcement_failed, server_timeout,
            # or a reason newer than this code. A call in such a reply may be half written, so none is run.
            return Run(stop or "no_stop_reason", messages, replies)
        if reply["content"]:  # Sent back whole: thinking and compaction blocks must arrive unchanged.
            messages.append({"role": "assistant", "content": reply["content"]})
        if calls := [block for block in reply["content"] if block["type"] == "tool_use"]:
            messages.append({"role": "user", "content": list(each(partial(answer, toolbox), calls))})
        elif stop not in ("pause_turn", "compaction"):  # These two ask for the history to be sent again.
            return Run(stop, messages, replies)
    return Run("turn_limit", messages, replies)


def answer(toolbox: Mapping[str, Tool], call: Json) -> Json:
    """The `tool_result` for one `tool_use`. A failure is a result too, so that the model can recover."""
    result = {"type": "tool_result", "tool_use_id": call["id"]}
    try:
        if call["name"] not in toolbox:
            raise ToolError(
                f"There is no tool called {call['name']}. You have: {', '.join(toolbox) or 'none'}."
            )
        tool = toolbox[call["name"]]
        check_input(call["input"], tool.definition.get("input_schema", {}))
        return result | {"content": tool.call(call["input"])}
    except AnthropicError:
        raise  # A tool that calls the API met an outage or a spending limit, which the model cannot fix.
    except Exception as error:
        content = error.content if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        return result | {"content": content, "is_error": True}


def check_input(given: object, schema: Json) -> None:
    """Raise a ToolError that lists each way in which a call's input misses its schema."""
    if faults := schema_faults(given, schema):
        raise ToolError(f"Invalid input. {'; '.join(faults)}")


def schema_faults(given: object, schema: Json) -> list[str]:
    from jsonschema import Draft202012Validator  # Slow to load, and many runs call no tool.

    return [f"{e.json_path}: {e.message}" for e in Draft202012Validator(schema).iter_errors(given)]


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    names = [tool.definition["name"] for tool in tools]
    toolbox = dict(zip(names, tools, strict=True))
    if len(toolbox) < len(names):
        raise ValueError(f"Two tools are called {next(name for name in names if names.count(name) > 1)}")
    return toolbox


def text_tool(name: str, description: str, function: Callable[..., str], /, **arguments: str) -> Tool:
    """A tool whose arguments are all required strings, given here as `argument="its description"`."""
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    definition = {"name": name, "description": description, "input_schema": schema}
    return Tool(definition, lambda given: function(**{key: given[key] for key in arguments}))

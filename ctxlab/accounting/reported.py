"""A response's `usage` as the API spells it. A log decodes into these faster than into dicts."""

from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert


class _Writes[Number](Struct, gc=False):
    ephemeral_5m_input_tokens: Number | None = None
    ephemeral_1h_input_tokens: Number | None = None


class _ServerTools[Number](Struct, gc=False):
    web_search_requests: Number | None = None


class Counts[Number](Struct, gc=False):
    """Of one pass, as in `iterations`."""

    input_tokens: Number | None = None
    cache_creation_input_tokens: Number | None = None
    cache_read_input_tokens: Number | None = None
    cache_creation: _Writes[Number] | None = None
    output_tokens: Number | None = None
    type: str | None = None
    model: str | None = None


class Reported[Number](Counts[Number]):
    server_tool_use: _ServerTools[Number] | None = None
    service_tier: str | None = None
    inference_geo: str | None = None
    iterations: list[Counts[Number]] | None = None
    speed: str | None = None


# A log's counts must be whole and plausible. A caller's may be any number, such as a mean from a DataFrame.
Checked = Reported[Annotated[int, Meta(ge=0, le=10**12)]]
_Unchecked = Reported[Any]


def reported(usage: Any) -> Reported[Any]:
    """Of a mapping, or of what is one already. An empty field, or a table's NaN, is a missing one."""
    if type(usage) is Reported:
        return usage
    if not hasattr(usage, "get"):
        raise ValueError(f"The response's `usage` must be a mapping, not {type(usage).__name__}.")
    given = {name: usage.get(name) for name in Reported.__struct_fields__}
    stated = {n: value for n, value in given.items() if value == value and (value or n.endswith("_tokens"))}
    try:
        return convert(stated, _Unchecked)
    except ValidationError as error:
        raise ValueError(f"The response's `usage` is not as the API writes it: {error}.") from None

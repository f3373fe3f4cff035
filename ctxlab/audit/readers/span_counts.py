"""From a span's attributes to the API's `usage`. Of several possible readings, it takes the cheapest."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import Usage
from ctxlab.audit.exchange import UNKNOWN_LIFETIME
from ctxlab.audit.readers import span_names as names

# A breakpoint on the last block leaves a few tokens uncached. An input count that is this close above the
# cached count includes it: otherwise the two would be equal by chance.
FEW_TOKENS = 50
TWO_WAYS = (
    "Some spans do not say whether their input count includes the cached tokens. It is taken to include them."
)
PART_MISSING = "Some spans give only part of a call's token counts."
UNSPLIT_COMPACTION = "Some spans do not say how much of a compaction was cached. It is priced as cache reads."
UNLOGGED_OPTIONS = "Some calls could use fast mode or an advisor, whose cost their spans do not show."
_MAY_BE_READ = re.compile(r"(?i)(?!.*(writ|creat)).*cach")


@dataclass
class Counts:
    """What one span says."""

    known: dict[str, int]  # By their meaning in `span_names`.
    unknown: dict[str, int]  # By their attribute.
    response: Json  # The API's own `id` and `usage`, if an attribute holds them.
    betas: str

    @classmethod
    def of(cls, fields: Json) -> "Counts":
        counts = cls({}, {}, _response(fields), str(fields.get("anthropic.beta")))
        for name, value in (fields | _unpacked(fields)).items():
            if value is None:
                continue
            if meaning := names.COUNTS.get(name):
                counts.known[meaning] = max(_whole(name, value), counts.known.get(meaning, 0))
            elif _may_be_billed(name):
                with suppress(ValueError):
                    if number := _whole(name, value):
                        counts.unknown[name] = number
        return counts

    def __getitem__(self, meaning: str) -> int:
        return self.known.get(meaning, 0)

    @property
    def written(self) -> int:
        return max(self["written"], self["5m"] + self["1h"])

    @property
    def cached(self) -> int:
        return self["read"] + self.written

    @property
    def leaves_cache_out(self) -> bool:
        """Whether the numbers themselves show that "input" does."""
        adds_up = self["total"] == self["input"] + self.cached + self["output"]
        return "input" in self.known and self.cached > 0 and (self["input"] < self.cached or adds_up)

    @property
    def is_partial(self) -> bool:
        """Whether it has only one side of a call, or a total that its other counts do not reach."""
        has_input = bool(self.known.keys() & {"input", "uncached"})
        most = sum(count for meaning, count in self.known.items() if meaning != "total")
        return has_input != ("output" in self.known) or self["total"] > most


class Exporter:
    """What is known of one exporter, from its source or from all of its spans in a file."""

    def __init__(self, scope: str, spans: Sequence[Counts]) -> None:
        cached = [each for each in spans if each.cached]
        self.uses_cache = bool(cached)
        self.includes_cache = next((v for k, v in names.INCLUDES_CACHE.items() if scope.startswith(k)), None)
        if self.includes_cache is None and any(each.leaves_cache_out for each in cached):
            self.includes_cache = False
        elif self.includes_cache is None and any(0 <= c["input"] - c.cached <= FEW_TOKENS for c in cached):
            self.includes_cache = True

    def usage(self, counts: Counts) -> tuple[Json, list[str]]:
        """With the reasons why the call may have cost more."""
        if raw := counts.response.get("usage"):
            whole = (
                raw.get("iterations") or raw.get("cache_creation") or not raw["cache_creation_input_tokens"]
            )
            output = max(counts["output"], raw.get("output_tokens") or 0)  # A stream's may be from its start.
            return raw | {"output_tokens": output}, [] if whole else [UNKNOWN_LIFETIME]
        caveats = [f"Some spans have a token count that ctxlab does not know: {n}." for n in counts.unknown]
        caveats += [PART_MISSING] * counts.is_partial
        if "uncached" in counts.known:
            uncached = counts["uncached"]
        elif counts.leaves_cache_out or self.includes_cache is False:
            uncached = counts["input"]
        else:
            uncached = max(counts["input"] - counts.cached, 0)
            caveats += [TWO_WAYS] * bool(counts.cached and not self.includes_cache)
        hour = counts["1h"] + counts["compaction 1h"]
        usage = Usage(uncached, max(counts.written - hour, 0), hour, counts["read"], counts["output"])
        if counts.written and not counts.known.keys() & {"5m", "1h"}:
            caveats.append(UNKNOWN_LIFETIME)
        if not usage.cache_read:
            read = max((n for name, n in counts.unknown.items() if _MAY_BE_READ.match(name)), default=0)
            usage = usage.plus(Usage(input=-min(read, uncached), cache_read=min(read, uncached)))
        if "fast-mode" in counts.betas or "advisor" in counts.betas:
            caveats.append(UNLOGGED_OPTIONS)

        uncached, written, hour, read, output = (
            counts[f"compaction {part}"] for part in ("uncached", "written", "1h", "read", "output")
        )
        compaction = Usage(uncached, written - hour, hour, read, output)
        usage = usage.minus(compaction)
        if extra := counts["extra input"]:
            read = extra * self.uses_cache
            compaction = Usage(input=extra - read, cache_read=read, output=counts["extra output"])
            caveats += [UNSPLIT_COMPACTION] * self.uses_cache
        answer = usage.to_api() | {"server_tool_use": {"web_search_requests": counts["searches"]}}
        if any(compaction):
            answer["iterations"] = [compaction.to_api() | {"type": "compaction"}, usage.to_api()]
        return answer, caveats


@lru_cache(maxsize=4_096)
def _may_be_billed(name: str) -> bool:
    return (
        name not in names.COUNTS
        and bool(names.LIKE_A_COUNT.search(name))
        and not names.NOT_BILLED.search(name)
    )


def _whole(name: str, value: Any) -> int:
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and (number := int(float(value))) >= 0:
            return number
    raise ValueError(f"{name} is not a count")


def _object(text: Any) -> Json:
    with suppress(ValueError, TypeError, RecursionError):
        return msgspec.json.decode(text, type=dict[str, Any])
    return {}


def _unpacked(fields: Json) -> Json:
    unpacked: Json = {}
    for name in fields.keys() & names.PACKED:
        text = str(fields[name]).replace("'", '"').replace("None", "null")  # LangSmith prints a Python dict.
        if not (counts := _object(text)) and text != "{}":
            raise ValueError(f"{name} is not an object of counts")
        unpacked |= {f"{name}.{key}": value for key, value in counts.items()}
    return unpacked


def _response(fields: Json) -> Json:
    found = [{"usage": _object(fields[names.RAW_USAGE])}] if names.RAW_USAGE in fields else []
    for name in fields.keys() & names.RESPONSES.keys():
        found.append(_object(fields[name]))
        for key in names.RESPONSES[name]:
            found[-1] = inner if isinstance(inner := found[-1].get(key), dict) else {}
    for response in found:
        # Other providers also say `input_tokens`, with another meaning.
        match response.get("usage"):
            case {"input_tokens": int(), "cache_creation_input_tokens": _} as usage:
                return {"id": response.get("id"), "usage": usage}
    return {}

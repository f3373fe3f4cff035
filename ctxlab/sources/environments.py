"""Environments for programs that must not have the real key."""

import re
from collections.abc import Iterable, Mapping, Sequence

ADDRESS = "127.0.0.1"  # Where every server of ctxlab's listens.
LOOPBACK = (ADDRESS, "localhost", "::1")
# Credentials, addresses and the switches to a cloud's endpoint. The choice of a model is harmless.
_LEADS_ELSEWHERE = re.compile(
    r"ANTHROPIC_(?!LOG$|(.*_)?MODEL$).*|CLAUDE.*(_USE_|KEY|TOKEN(?!S)|URL|HELPER).*", re.IGNORECASE
)
_SECRET_NAME = re.compile("auth|key|token(?!s)", re.IGNORECASE)
_SHORTEST_SECRET = 8


def pointed_at(url: str, key: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """An environment that leads to a server on loopback, less Anthropic's credentials and any way round."""
    harmless = without(keys_in(inherited), inherited)
    kept = {name: value for name, value in harmless.items() if not _LEADS_ELSEWHERE.fullmatch(name)}
    direct = kept.get("no_proxy") or kept.get("NO_PROXY")
    if direct != "*":
        kept["no_proxy"] = kept["NO_PROXY"] = f"{direct},{ADDRESS}" if direct else ADDRESS
    return kept | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}


def keys_in(environment: Mapping[str, str]) -> list[str]:
    return [
        "sk-ant-",
        *secrets_in(each for each in environment.items() if _LEADS_ELSEWHERE.fullmatch(each[0])),
    ]


def without(keys: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not any(key in value for key in keys)}


def secrets_in(settings: Iterable[tuple[str, str]]) -> list[str]:
    values = (value.removeprefix("Bearer ") for name, value in settings if _SECRET_NAME.search(name))
    return [value for value in values if len(value) >= _SHORTEST_SECRET]

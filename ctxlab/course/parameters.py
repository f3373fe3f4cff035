"""Parameters that several lessons take."""

import os
from typing import Any

from ctxlab.views.results import Shown, code


def key_in(variable: str | None) -> str | None:
    """The key that an environment variable holds, so that a notebook need only name the variable."""
    if variable is not None and not os.environ.get(variable):
        # The name is left out, in case it is a key that was pasted in its place.
        raise ValueError(
            "key_variable must be the name of an environment variable that holds the key. "
            "Set that variable in the shell that starts ctxlab."
        )
    return None if variable is None else os.environ[variable]


def for_a_live_run(model: str, budget_usd: float) -> Shown:
    """The parameters to paste."""
    return code(f'source = "live"\nmodel = "{model}"\nbudget_usd = {budget_usd:.2f}')


def listed(name: str, values: Any, least: int) -> list[int]:
    """A parameter that lists sizes, in order and without repeats."""
    is_whole = isinstance(values, list | tuple | range) and all(isinstance(value, int) for value in values)
    if not is_whole or len(set(values)) < least:
        raise ValueError(f"{name} must be a list of {least} or more whole numbers, not {values!r}.")
    return sorted(set(values))

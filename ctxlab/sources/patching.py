"""Wraps another library's function for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, a call of that function or method becomes `around(original, *arguments, **options)`.

    Others may import or wrap the wrapper and keep it, as a session's fixture or a tracing library does.
    So it passes calls straight on afterwards, and what they put in its place is left there.
    """
    original, is_own, is_on = getattr(owner, name), name in vars(owner), True

    @wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options) if is_on else original(*arguments, **options)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        is_on = False
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original) if is_own else delattr(owner, name)

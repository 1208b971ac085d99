"""Replace a library's function during one call."""

from collections.abc import Callable
from typing import Any


def call_with_patch[T](
    owner: object, name: str, value: object, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Call `function` while the attribute `name` of `owner` is `value`. Other models in the process are unaffected."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        return function(*args, **kwargs)
    finally:
        setattr(owner, name, original)

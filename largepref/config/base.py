import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints


def _expand(value: Any) -> Any:
    """The shell leaves the ~ alone in `key=~/folder`."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


Text = Annotated[str, StringConstraints(min_length=1)]
Location = Annotated[Text, BeforeValidator(_expand)]


class Section(BaseModel):
    """A block of settings. The docstring under a field is its entry in the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

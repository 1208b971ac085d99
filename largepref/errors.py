"""The failures that are reported as one message, with no traceback."""


class RunError(Exception):
    """The run cannot go on, for a reason that the message explains."""

    exit_code = 1


class UserError(RunError):
    """A mistake in the settings or the input."""

    exit_code = 2


class Stopped(RunError):
    """The run was asked to stop, and has saved its work."""

    exit_code = 143


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

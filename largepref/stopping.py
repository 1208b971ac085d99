"""Notice that the job has been asked to stop, or has gone long without saving."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil

Stop = Callable[[], bool]


def never() -> bool:
    return False


class Timer:
    def __init__(self, minutes: float) -> None:
        self.minutes, self.began = minutes, time.monotonic()

    def restart(self) -> None:
        self.began = time.monotonic()

    @property
    def is_up(self) -> bool:
        return time.monotonic() - self.began > 60 * self.minutes


def _launchers() -> list[psutil.Process]:
    """DeepSpeed's two processes above this rank. SIGTERM to the outer one ends it without a word to the ranks."""
    found = []
    with suppress(psutil.Error):
        for process in psutil.Process().parents()[:2]:
            if not any(Path(word).name.partition(".")[0] in ("deepspeed", "ds") for word in process.cmdline()[:4]):
                break
            found.append(process)
    return found


_LAUNCHERS = _launchers()  # at import, before the slow start-up in which they could go


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def stop_requests(stop_file: Path) -> Iterator[Stop]:
    """Yields a test of whether a signal has come, the launcher has gone, or the file has appeared."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received and not _LAUNCHERS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        received.append(number)

    may_handle_signals = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if may_handle_signals else ()
    previous = {number: signal.signal(number, note) for number in numbers}

    def restore_handlers() -> None:
        while previous:
            signal.signal(*previous.popitem())

    # A reward's forked workers must still exit on SIGTERM, or terminating their pool would hang.
    os.register_at_fork(after_in_child=restore_handlers)
    try:
        yield lambda: bool(received) or stop_file.exists() or any(map(_has_ended, _LAUNCHERS))
    finally:
        restore_handlers()

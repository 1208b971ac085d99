"""The command that trains on some ranks of this machine."""

import socket
import sys
from pathlib import Path


def train_command(ranks: int, settings: list[str]) -> list[str]:
    """On a free port, so that other jobs can run beside it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    launcher = [str(Path(sys.executable).with_name("deepspeed")), "--num_gpus", str(ranks), "--master_port", port]
    return [*launcher, "--module", "largepref", "train", *settings]

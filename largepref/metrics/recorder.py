"""All that rank 0 writes about a run as it goes."""

from collections.abc import Sequence
from pathlib import Path

from largepref.config import Config
from largepref.metrics.alarms import Alarms
from largepref.metrics.board import Board
from largepref.metrics.log import MetricsLog, Record, read_log
from largepref.results import Results


class Recorder:
    def __init__(self, folder: Path, config: Config, done: int) -> None:
        self.log = MetricsLog(folder, done)
        self.board = Board(folder / "tensorboard", read_log(folder), done, online=bool(config.online))
        self.alarms = Alarms(read_log(folder), config.train.batch_size)

    def write(
        self,
        step: int,
        values: Record,
        trained: Results,
        held_out: Results | None = None,
        answers: Sequence[Sequence[str]] = (),
    ) -> None:
        self.board.scalars(self.log.write(step, values | self.alarms.check(values, trained)))
        self.board.histogram("margins/train", step, trained["rewards/margins"])
        if held_out:
            self.board.histogram("margins/eval", step, held_out["rewards/margins"])
        if answers:
            self.board.table("answers", step, answers)

    def close(self) -> None:
        self.log.close()
        self.board.close()

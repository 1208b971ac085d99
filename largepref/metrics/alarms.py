"""Two ways in which a preference run goes wrong while its loss improves. Each is reported once in a run."""

from collections.abc import Iterable
from statistics import fmean

import numpy as np

from largepref.console import say
from largepref.metrics.log import Record
from largepref.results import Results

_RECENT, _FEWEST = 256, 64  # pairs
_COLLAPSE = 0.5  # nats a token: its probability is down by 40%
_CORRELATION = 0.6


class Alarms:
    def __init__(self, history: Iterable[Record], batch_size: int) -> None:
        self.recent: Results | None = None
        self.raised: set[str] = set()
        self.first_steps, self.start = -(-_FEWEST // batch_size), list[float]()
        for record in history:
            self._remember(record)

    def check(self, values: Record, results: Results) -> Record:
        """The flags to log with this step."""
        self.recent = Results.joined(filter(None, [self.recent, results])).take(slice(-_RECENT, None))
        found = {"warnings/collapse": self._collapse(self.recent), "warnings/length": self._length(self.recent)}
        flags = {name: 1.0 for name, message in found.items() if message and name not in self.raised}
        for name in flags:
            say("warning", found[name])
        self._remember(values | flags)
        return flags

    def _remember(self, record: Record) -> None:
        self.raised |= {name for name in record if name.startswith("warnings/")}
        if len(self.start) < self.first_steps and record.get("logps/chosen") is not None:
            self.start.append(record["logps/chosen"] / record["lengths/chosen"])

    def _collapse(self, recent: Results) -> str:
        chosen = recent.take(np.isfinite(recent["logps/chosen"]))
        if len(chosen) < _FEWEST or not self.start:
            return ""
        tokens, has_reference = chosen["lengths/chosen"].sum(), "log_ratios/chosen" in chosen.columns
        change = chosen["log_ratios/chosen" if has_reference else "logps/chosen"].sum() / tokens
        if (fall := (0 if has_reference else fmean(self.start)) - change) < _COLLAPSE:
            return ""
        return (
            f"the chosen answers are becoming unlikely: their log-prob is down by {fall:.1f} a token. The model may "
            "be getting worse while its loss improves. Try a lower optim.lr, a higher loss.beta, or loss.nll_weight=1."
        )

    def _length(self, recent: Results) -> str:
        pairs = recent.take(np.isfinite(recent["rewards/margins"]))
        margin, longer = pairs["rewards/margins"], pairs["lengths/chosen"] - pairs["lengths/rejected"]
        if len(pairs) < _FEWEST or not (margin.std() and longer.std()):
            return ""
        if abs(correlation := np.corrcoef(margin, longer)[0, 1]) < _CORRELATION:
            return ""
        return (
            f"the model is learning to prefer {'longer' if correlation > 0 else 'shorter'} answers: its margin follows "
            f"the difference in length (correlation {correlation:.2f}). If that is not the aim, see "
            "loss.length_normalize and loss.ld_alpha."
        )

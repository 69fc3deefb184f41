"""What every check is given, and what it gives back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas

from ppl_bandits.agent import summary
from ppl_bandits.analysis.experiments.design import Design, Given
from ppl_bandits.analysis.experiments.fitting import Fit
from ppl_bandits.analysis.experiments.splits import SplitTest


class Study(NamedTuple):
    """Some rows of a log, and what was made of them. The `table` is in the order of the arms."""

    given: Given
    design: Design
    fit: Fit
    table: pandas.DataFrame
    split: SplitTest | None
    is_mostly_missing: bool

    @property
    def leader(self) -> int:
        return summary.leader(self.table)

    def name(self, arm: int) -> str:
        return repr(self.table.index.tolist()[arm])


class Finding(NamedTuple):
    """Something to tell the user. If an assumption is broken, `objection` says so in a clause.

    The verdict is then never to stop, whatever the evidence, and it has no guarantee.
    """

    text: str
    objection: str | None = None


type Check = Callable[[Study], Iterator[Finding]]

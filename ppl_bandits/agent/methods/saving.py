"""Writing an agent to a file, and reading it back."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Self

from ppl_bandits._utils._precision import computed
from ppl_bandits.agent.methods.state import AgentState
from ppl_bandits.agent.saved import loading, saving


class SavingMethods(AgentState):
    def save(self, path: str | PathLike[str]) -> None:
        """Write the agent to one file, with its waiting decisions and its log.

        The file of a stored agent opens as one in memory, with the latest `max_log` of its log.

        Parameters
        ----------
        path
            Where to write. Whatever goes wrong, a file that is already there stays whole.
        """
        self._sync()
        now, contents = self._frozen()
        if self._ledger.is_stored:
            logged = self._ledger.log(now.learnt).latest(now.setup.terms.max_log)
            kept = {entry.key: entry for entry in (*logged, *contents.settled)}
            contents = contents._replace(settled=list(kept.values()))
        computed(now.setup.is_float64, saving.save, now, contents, Path(path))

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        model: Callable[..., Any] | None = None,
        *,
        sampler: Any = None,
        policy: Any = None,
        seed: int | None = None,
        refit: bool = False,
    ) -> Self:
        """Read a saved agent, which carries on as though it had never stopped.

        Loading runs no code from the file. If the model passes the file's checks but is not traced
        as it was, as after an edit, the saved rows are learnt again.

        Parameters
        ----------
        path
            A file from `save`, of this release or any earlier one.
        model
            The NumPyro function. A member of `pb.families` need not be passed.
        sampler, policy
            Needed where they were your own. Another sampler or policy starts afresh on the rows.
        seed
            Gives a replica its own random numbers. An agent that never had one needs none.
        refit
            Learn the saved rows under `model`, even though it is not the model that was saved.

        Returns
        -------
        Agent
        """
        agent = cls.__new__(cls)
        agent.__setstate__(loading.load(Path(path), model, sampler, policy, seed, refit))
        return agent

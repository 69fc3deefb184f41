"""Ways to draw from a posterior, and the types that a plug-in sampler is handed."""

from ppl_bandits.data.rows import Rows
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.exact import Exact
from ppl_bandits.samplers.kernel import NUTS, Kernel
from ppl_bandits.samplers.langevin import SGLD, ULA
from ppl_bandits.samplers.laplace import Laplace
from ppl_bandits.samplers.paper import PaperSGLD, PaperULA

__all__ = [
    "NUTS",
    "SGLD",
    "ULA",
    "Exact",
    "Kernel",
    "Laplace",
    "PaperSGLD",
    "PaperULA",
    "Rows",
    "Target",
]

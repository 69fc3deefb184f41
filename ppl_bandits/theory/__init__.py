"""How hard it is to find the best arm: characteristic times, optimal weights and designs."""

from ppl_bandits.theory.complexity import (
    Complexity,
    characteristic_time,
    linear_characteristic_time,
)
from ppl_bandits.theory.designs import Design, design

__all__ = ["Complexity", "Design", "characteristic_time", "design", "linear_characteristic_time"]

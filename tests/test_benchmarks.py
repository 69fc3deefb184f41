"""The benchmarks use private names, and are too slow to run here. So check that they import."""

from importlib import import_module
from pkgutil import walk_packages

import pytest

import benchmarks

NAMES = {module.name for module in walk_packages(benchmarks.__path__, "benchmarks.")}
NEEDS_BLACKJAX = {"benchmarks.speed.blackjax_peer"}


@pytest.mark.parametrize("name", sorted(NAMES - NEEDS_BLACKJAX))
def test_a_benchmark_imports_and_says_what_it_is(name):
    assert import_module(name).__doc__

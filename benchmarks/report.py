"""Prints results as Markdown tables, and writes them into the pages beside this file."""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

import ppl_bandits as pb

PAGES, DOCS = Path(__file__).parent, Path(__file__).parents[1] / "docs"


def run_parts(*parts: Callable[[], object]) -> None:
    """Run the parts named on the command line, or all."""
    by_name = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"Unknown parts {sorted(unknown)}; choose from {list(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()


@contextmanager
def counting_warnings(tally: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pb.SamplerWarning)
        yield
    tally += [str(warning.message) for warning in caught if warning.category is pb.SamplerWarning]


def timed(function: Callable[[], object]) -> tuple[float, object]:
    # Here, so that a peer's process does not pay for it.
    import jax

    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - began, result


def mean_and_error(values: np.ndarray) -> str:
    return f"{values.mean():,.1f} ± {values.std(ddof=1) / np.sqrt(len(values)):,.1f}"


def _cell(value: object) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    """Prints it too."""
    lines = [header, ["---"] * len(header), *([_cell(value) for value in row] for row in rows)]
    print(text := "\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
    return text


def publish(
    page: str, name: str, header: list[str], rows: Iterable[Iterable[object]], partial: bool = False
) -> None:
    """Print a table, and unless it is `partial`, write it into a page."""
    text = table(header, rows)
    if not partial:
        replace_block(PAGES / f"{page}.md", name, text)


def publish_rows(page: str, name: str, header: list[str], rows: list[list[object]]) -> None:
    """Print some rows of a page's table, and put them in place of those with their first cell."""
    path = PAGES / f"{page}.md"
    block = path.read_text().split(f"<!-- {name} -->")[1].split("<!-- end -->")[0]
    new, keys = table(header, rows).splitlines(), tuple(f"| {row[0]} |" for row in rows)
    kept = [line for line in block.strip().splitlines()[2:] if not line.startswith(keys)]
    lines = sorted(kept + new[2:], key=lambda line: line.split("|")[1].strip(" `"))
    replace_block(path, name, "\n".join(new[:2] + lines))


def replace_block(path: Path, name: str, text: str) -> None:
    """Replace what stands between the comments `<!-- name -->` and `<!-- end -->`."""
    with FileLock(Path(tempfile.gettempdir(), "ppl-bandits-docs.lock")):
        before, rest = path.read_text().split(f"<!-- {name} -->")
        path.write_text(
            f"{before}<!-- {name} -->\n\n{text}\n\n{rest[rest.index('<!-- end -->') :]}"
        )

"""The `ppl-bandits` command. Each subcommand imports JAX only when it runs."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from ppl_bandits.errors import SamplerError

app = typer.Typer(
    help="Thompson sampling on any NumPyro model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
reproduce = typer.Typer(help="Run the papers' experiments.", no_args_is_help=True)
app.add_typer(reproduce, name="reproduce")

Runs = Annotated[int, typer.Option(min=1, help="Independent runs.")]
Horizon = Annotated[int, typer.Option(min=1, help="Rounds in each run.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed for all random numbers.")]


@reproduce.command()
def langevin(
    out: Annotated[Path, typer.Option(file_okay=False, help="Folder for the results.")],
    runs: Runs = 100,
    horizon: Horizon = 1000,
    seed: Seed = 0,
) -> None:
    """Figure 1 of Mazumdar et al. (2020), with our default sampler beside the paper's."""
    from ppl_bandits.cli import langevin_figure

    langevin_figure.reproduce(out, runs=runs, horizon=horizon, seed=seed)


@app.command()
def simulate(
    model_file: Annotated[
        Path,
        typer.Argument(exists=True, dir_okay=False, help="Python file with model and scenario()."),
    ],
    sampler: Annotated[str, typer.Option(help="sgld, nuts, laplace, exact, ...")] = "sgld",
    policy: Annotated[str, typer.Option(help="thompson, ucb or uniform.")] = "thompson",
    runs: Runs = 10,
    horizon: Horizon = 1000,
    seed: Seed = 0,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="Folder for a plot, a table and the runs.")
    ] = None,
) -> None:
    """Play a model file's bandit against its scenario, and report the regret."""
    from ppl_bandits.cli import simulate_file

    simulate_file.run(model_file, sampler, policy, out, runs=runs, horizon=horizon, seed=seed)


def _show_warning(message: Warning | str, *where: Any, **unused: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        app()
    except (ValueError, TypeError, OSError, SamplerError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)

"""The `ppl-bandits` command. Each subcommand imports JAX only when it runs."""

import io
import os
import re
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
import typer

from ppl_bandits.errors import InputError, InputTypeError, SamplerError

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
Delta = Annotated[float, typer.Option(help="The accepted chance of naming a wrong arm.")]
Folder = Annotated[Path, typer.Option(file_okay=False, help="Folder for the results.")]
ModelFile = Annotated[
    Path, typer.Argument(exists=True, dir_okay=False, help="Python file with model and scenario().")
]
Sampler = Annotated[str, typer.Option(help="sgld, nuts, laplace, exact, ...")]
Policy = Annotated[str, typer.Option(help="thompson, ucb, uniform, t3c, ...")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Html = Annotated[Path | None, typer.Option(dir_okay=False, help="Write a report with plots.")]
NetCDF = Annotated[Path | None, typer.Option(dir_okay=False, help="Write the draws, for ArviZ.")]

LogFile = Annotated[
    str,
    typer.Argument(
        help="A file of CSV, JSON lines, Excel or Parquet; a stored agent's database, as a file "
        "or a URL; or - for the standard input.",
    ),
]
AgentName = Annotated[str | None, typer.Option(help="The stored agent, if a database has several.")]
Contexts = Annotated[list[str] | None, typer.Option(help="Columns of features: numbers or text.")]
LogSampler = Annotated[
    str | None, typer.Option(help="By default exact for a family, and else sgld.")
]
Decimal = Annotated[
    Literal[".", ","] | None, typer.Option(help="The decimal mark, if the file leaves doubt.")
]
Encoding = Annotated[str | None, typer.Option(help="That of a text file, such as cp1251.")]
Sheet = Annotated[str | None, typer.Option(help="A workbook's sheet, if several have the columns.")]

# The second is EX_SOFTWARE, since Python's own 1 would read as a failed diagnosis.
_BAD_INPUT, _FAULT = 2, 70
_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
_EXIT_HELP = (
    "Exit status: 0 passed, 1 failed, 2 bad input, 3 the reference was unreliable, "
    "70 a fault in the program."
)


@reproduce.command("langevin")
def _langevin(
    out: Folder,
    runs: Runs = 100,
    horizon: Horizon = 1000,
    seed: Seed = 0,
) -> None:
    """Figure 1 of Mazumdar et al. (2020), with our default sampler beside the paper's."""
    from ppl_bandits.reproduce import langevin

    langevin.reproduce(out, runs=runs, horizon=horizon, seed=seed)


@reproduce.command("approximation")
def _approximation(out: Folder, runs: Runs = 20, horizon: Horizon = 50_000, seed: Seed = 0) -> None:
    """How inexact draws cost regret: the paper's Example 1, and its SGLD on close arms."""
    from ppl_bandits.reproduce import approximation

    approximation.reproduce(out, runs=runs, horizon=horizon, seed=seed)


@reproduce.command("best-arm")
def _best_arm(out: Folder, runs: Runs = 500, delta: Delta = 0.01, seed: Seed = 0) -> None:
    """Top-two sampling beside its baselines, on the Gaussian arms of Shang et al. (2020)."""
    from ppl_bandits.reproduce import best_arm

    best_arm.reproduce("best-arm", out, runs=runs, delta=delta, seed=seed)


@reproduce.command("linear")
def _linear(out: Folder, runs: Runs = 500, delta: Delta = 0.01, seed: Seed = 0) -> None:
    """The rules for linear arms, where the most useful arm to pull is plainly not the best."""
    from ppl_bandits.reproduce import best_arm

    best_arm.reproduce("linear", out, runs=runs, delta=delta, seed=seed)


@reproduce.command("tuning")
def _tuning(out: Folder, runs: Runs = 30, seed: Seed = 0) -> None:
    """D-TTTS on Beta reservoirs, GPO on test functions, and an SVM (needs scikit-learn)."""
    from ppl_bandits.reproduce import tuning

    tuning.reproduce(out, runs=runs, seed=seed)


@app.command("simulate")
def _simulate(
    model_file: ModelFile,
    sampler: Sampler = "sgld",
    policy: Policy = "thompson",
    runs: Runs = 10,
    horizon: Horizon = 1000,
    seed: Seed = 0,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="Folder for a plot, a table and the runs.")
    ] = None,
) -> None:
    """Play a model file's bandit against its scenario, and report the regret."""
    from ppl_bandits.cli import simulate

    simulate.run(model_file, sampler, policy, out, runs=runs, horizon=horizon, seed=seed)


@app.command("diagnose", epilog=_EXIT_HELP)
def _diagnose(
    model_file: ModelFile,
    sampler: Sampler = "sgld",
    policy: Policy = "thompson",
    horizon: Annotated[int, typer.Option(min=1, help="Rounds to play before judging.")] = 1000,
    reference: Annotated[
        Literal["auto", "nuts"], typer.Option(help="auto is exact for a family, and else NUTS.")
    ] = "auto",
    draws: Annotated[int, typer.Option(min=1000, help="Draws to judge.")] = 5000,
    seed: Seed = 0,
    as_json: Json = False,
    html: Html = None,
    netcdf: NetCDF = None,
) -> None:
    """Play a model file's scenario, and judge whether the sampler's draws follow the posterior."""
    from ppl_bandits.cli import diagnose
    from ppl_bandits.cli.destination import Destination

    destination = Destination(as_json, html, netcdf)
    report = diagnose.run(
        model_file, sampler, policy, reference, horizon=horizon, draws=draws, seed=seed
    )
    destination.deliver(report)
    raise typer.Exit(_EXIT_STATUS[report.status])


@app.command("compare", epilog=f"The verdict is on the first sampler. {_EXIT_HELP}")
def _compare(
    model_file: ModelFile,
    samplers: Annotated[str, typer.Option(help="Names, with commas.")] = "sgld,nuts,laplace",
    policy: Policy = "thompson",
    runs: Annotated[int, typer.Option(min=2, help="Independent runs.")] = 10,
    horizon: Horizon = 500,
    seed: Seed = 0,
    as_json: Json = False,
    html: Html = None,
    netcdf: NetCDF = None,
) -> None:
    """Compare samplers' regret, fidelity and speed on a model file's scenario."""
    from ppl_bandits.cli import compare
    from ppl_bandits.cli.destination import Destination

    destination = Destination(as_json, html, netcdf)
    names = samplers.replace(",", " ").split()
    report = compare.run(model_file, names, policy, runs=runs, horizon=horizon, seed=seed)
    destination.deliver(report)
    raise typer.Exit(_EXIT_STATUS[report.status])


@app.command("analyze", context_settings={"allow_extra_args": True})
def _analyze(
    command: typer.Context,
    log: LogFile,
    arm: Annotated[str, typer.Option(help="Column with the arm's label.")],
    reward: Annotated[list[str], typer.Option(help="Column with the outcome. Repeat for several.")],
    model: Annotated[
        str, typer.Option(help="A model file, or a family: bernoulli, 'gaussian(noise_sd=5)', ...")
    ],
    trials: Annotated[
        str | None, typer.Option(help="Column with the trials that a row's reward is a total of.")
    ] = None,
    context: Contexts = None,
    period: Annotated[
        str | None,
        typer.Option(help="Column of dates or periods, within which to compare the arms."),
    ] = None,
    unit: Annotated[
        str | None, typer.Option(help="Column of users' ids, to count each user once.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(help="Column of segments, to report each apart.")
    ] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(help="The planned shares of traffic to check: equal, or A=90,B=10."),
    ] = None,
    floor: Annotated[float, typer.Option(help="Least share of traffic for each arm.")] = 0.0,
    delta: Annotated[float, typer.Option(help="Chance allowed of naming a wrong winner.")] = 0.05,
    epsilon: Annotated[float, typer.Option(help="A shortfall that counts as a tie.")] = 0.0,
    sampler: LogSampler = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    name: AgentName = None,
    seed: Seed = 0,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """From an experiment's log to each arm's value, chance of being best and next traffic."""
    contexts = _checked_for_a_log(command, context, log, html)
    from ppl_bandits.analysis.experiments import log_rows
    from ppl_bandits.analysis.experiments.analyze import Options
    from ppl_bandits.analysis.logs.sources import Reading
    from ppl_bandits.cli import analyze

    columns = log_rows.Columns(arm, reward, trials, contexts)
    source = log_rows.Source(log, columns, decimal, Reading(encoding, sheet, name))
    options = Options(sampler, floor, delta, epsilon, seed, period, by, split, unit)
    analyze.run(source, model, options, as_json, html)


@app.command("evaluate", context_settings={"allow_extra_args": True})
def _evaluate(
    command: typer.Context,
    log: LogFile,
    model: Annotated[list[str], typer.Option(help="A model file or a family. Repeat for several.")],
    arm: Annotated[str, typer.Option(help="Column with the arm's label.")] = "arm",
    reward: Annotated[str, typer.Option(help="Column with the outcome.")] = "reward",
    probability: Annotated[
        str, typer.Option(help="Column with the chance that the logged arm had.")
    ] = "probability",
    context: Contexts = None,
    value: Annotated[
        str | None, typer.Option(help="Column with what each row earned, if a model cannot tell.")
    ] = None,
    unit: Annotated[
        str | None, typer.Option(help="Column with the id of a user, whose rows go together.")
    ] = None,
    position: Annotated[
        str | None, typer.Option(help="Column with each row's place in its slate.")
    ] = None,
    train: Annotated[
        float, typer.Option(help="The first share of rows, which models learn.")
    ] = 0.5,
    level: Annotated[float, typer.Option(help="The coverage of the intervals.")] = 0.95,
    sampler: LogSampler = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    name: AgentName = None,
    seed: Seed = 0,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Rank models by what they would have earned on a log, whose rows are in order of time."""
    contexts = _checked_for_a_log(command, context, log, html)
    from ppl_bandits.analysis.logs.sources import Reading
    from ppl_bandits.analysis.off_policy.logged import Names, read_logged
    from ppl_bandits.analysis.off_policy.ranking import Options
    from ppl_bandits.cli import evaluate

    names = Names(arm, reward, probability, contexts or None, value, unit, position)
    logged = read_logged(log, names, Reading(encoding, sheet, name), decimal)
    evaluate.run(logged, model, Options(sampler, train, level, seed), as_json, html)


@app.command(
    "serve",
    epilog="Any address but loopback needs a token in PPL_BANDITS_TOKEN. With that set, changing "
    "arms needs another in PPL_BANDITS_ADMIN_TOKEN.",
)
def _serve(
    model: Annotated[
        str,
        typer.Argument(help="A model file, or a family: bernoulli, 'gaussian(noise_sd=5)', ..."),
    ],
    storage: Annotated[
        str, typer.Option(envvar="PPL_BANDITS_STORAGE", help="An SQLite file or a PostgreSQL URL.")
    ] = "bandit.db",
    name: Annotated[str, typer.Option(help="The agent's name in the database.")] = "default",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=64, help="Processes that serve.")] = 1,
    arms: Annotated[
        str | None,
        typer.Option(help="Labels, with commas. By default the file's, the stored ones, or A,B."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds for which a decision waits for its reward.")
    ] = None,
    default_reward: Annotated[
        float | None, typer.Option(help="What a decision that times out counts as.")
    ] = None,
    sampler: LogSampler = None,
) -> None:
    """Serve a bandit over HTTP, with a status page."""
    from ppl_bandits.cli import serve

    given = serve.Served(model, storage, name, arms, timeout, default_reward, sampler)
    serve.run(given, host, port, workers)


def _checked_for_a_log(
    command: typer.Context, context: list[str] | None, log: str, html: Path | None
) -> list[str]:
    """The columns of the context, of which one --context may name several."""
    if command.args and len(context or ()) != 1:
        raise InputError(f"{command.args[0]!r} belongs to no option.")
    if log != "-" and "://" not in log and not os.path.exists(log):
        raise InputError(f"The file {log!r} does not exist.")
    if html is not None:
        if html.exists() and os.path.exists(log) and html.samefile(log):
            raise InputError(f"--html would write over the log, {log}.")
        html.parent.mkdir(parents=True, exist_ok=True)
    return [*(context or ()), *command.args]


def _show_warning(message: Warning | str, *where: Any, **unused: Any) -> None:
    damaged = re.match(
        r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
    )
    if damaged and os.environ["JAX_COMPILATION_CACHE_DIR"] == str(folder := _cache_folder()):
        # JAX compiles again, but never writes over an entry, so it would warn on every run.
        for entry in folder.glob(f"{damaged[1]}-*"):
            entry.unlink(missing_ok=True)
    else:
        print(f"Warning: {message}", file=sys.stderr)


def _cache_folder() -> Path:
    return platformdirs.user_cache_path("ppl-bandits")


def _keep_compiled_code() -> None:
    """JAX reads these when it is imported. A user's own values win."""
    folder = _cache_folder()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    if os.environ["JAX_COMPILATION_CACHE_DIR"] == str(folder):
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))


def main() -> None:
    _keep_compiled_code()
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, InputTypeError, OSError, ModuleNotFoundError, SamplerError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_EXIT_STATUS["fail"] if isinstance(error, SamplerError) else _BAD_INPUT)
    except Exception:
        traceback.print_exc()
        print("This is a fault in ppl-bandits or in code that it ran.", file=sys.stderr)
        sys.exit(_FAULT)

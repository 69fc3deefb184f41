"""Reads `--model`, which names a family or a model file."""

import ast
from pathlib import Path
from typing import Any

from ppl_bandits import families, models
from ppl_bandits.analysis.log_model import LogModel
from ppl_bandits.cli import model_file
from ppl_bandits.errors import InputError

_FAMILIES = {name.lower(): getattr(families, name) for name in families.__all__}


def read(choice: str) -> LogModel:
    names, settings = definitions(choice, "--model")
    return LogModel(names["model"], settings, names.get("arms"))


def definitions(choice: str, argument: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `model_file.read`. A family stands for a file that defines nothing but `model`."""
    name, bracket, options = choice.partition("(")
    if family := _FAMILIES.get(name.strip().lower().replace("-", "").replace("_", "")):
        return {"model": family(**_keywords(bracket + options))}, {}
    if choice.strip().lower().replace("_", "-") == "pooled-bernoulli":
        return {"model": models.pooled_bernoulli}, {}
    if not Path(choice).is_file():
        raise InputError(
            f"{argument} {choice!r} is neither a file nor a family. The families are "
            "bernoulli, pooled-bernoulli, poisson, gaussian, normal-inverse-gamma and "
            "linear-gaussian."
        )
    return model_file.read(Path(choice))


def _keywords(text: str) -> dict[str, Any]:
    try:
        call: Any = ast.parse(f"family{text or '()'}", mode="eval").body
        if not call.args:
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        pass
    raise InputError(f"A family takes numbers by name, as in 'bernoulli(beta=50)', not {text}.")

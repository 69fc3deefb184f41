"""A sampler's or policy's state, which is some named arrays, as a list in the document."""

from typing import Any

# Raise this when a built-in state changes its meaning but keeps its shape.
REVISION = 1


def listed(arrays: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, "array": array} for name, array in arrays.items()]


def by_name(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {entry["name"]: entry["array"] for entry in entries}

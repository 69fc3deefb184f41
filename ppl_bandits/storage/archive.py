"""The container: a zip file with one JSON document, whose arrays are members of their own."""

import json
import zipfile
from typing import IO, Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.data import limits
from ppl_bandits.errors import InputError
from ppl_bandits.storage.plain import as_key

FORMAT = "ppl_bandits agent"
VERSION = 3

_DOCUMENT = "agent.json"
_MAX_BYTES = 2 * (limits.MAX_ROW_BYTES + limits.MAX_STATE_BYTES + 2 * 2**30)


def write(file: IO[bytes], document: dict[str, Any]) -> None:
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: Any) -> dict[str, str]:
        name = f"{len(arrays)}.npy"
        arrays[name] = np.asarray(array)
        return {"npy": name}

    text = json.dumps(
        {"format": FORMAT, "version": VERSION} | document, default=set_aside, indent=1
    )
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_DOCUMENT, text)
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(file: IO[bytes], title: str) -> dict[str, Any]:
    try:
        version, document = _contents(zipfile.ZipFile(file))
    except Exception as error:
        # A changed byte can surface as almost any error from the zip, JSON or array readers.
        raise InputError(f"{title} is damaged, or is not a saved agent: {error}") from error
    if version > VERSION:
        raise InputError(
            f"{title} is in format {version}, and this release reads up to format {VERSION}. "
            "Upgrade ppl_bandits."
        )
    return document


def _contents(archive: zipfile.ZipFile) -> tuple[int, dict[str, Any]]:
    def fetch(entry: dict[str, Any]) -> Any:
        if entry.keys() != {"npy"}:
            return entry
        with archive.open(entry["npy"]) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
        raise InputError(f"it unpacks to over {_MAX_BYTES // 2**30} GiB, more than an agent holds.")
    if broken := archive.testzip():
        raise InputError(f"the checksum of {broken} is wrong.")
    text = archive.read(_DOCUMENT)
    heading = json.loads(text)
    if heading["format"] != FORMAT:
        raise InputError(f"its format is {heading['format']!r:.80}.")
    version = int(heading["version"])
    if version < 1:
        raise InputError(f"its version is {version}.")
    if version > VERSION:
        return version, {}
    return version, json.loads(text, object_hook=fetch) | {"version": version}


def listed(tree: Tree) -> list[dict[str, Any]]:
    """Nested dicts of arrays as a list, since JSON would turn integer keys into text."""
    leaves = jax.tree.leaves_with_path(tree)
    return [{"path": [step.key for step in path], "array": leaf} for path, leaf in leaves]


def nested(entries: list[dict[str, Any]]) -> dict[Any, Tree]:
    tree: dict[Any, Tree] = {}
    for entry in entries:
        *parents, last = map(as_key, entry["path"])
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = entry["array"]
    return tree

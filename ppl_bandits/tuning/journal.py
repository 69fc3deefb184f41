"""A search's file: a line of JSON for its settings, and one for each ask and each tell."""

import json
import os
from pathlib import Path
from typing import Any

from ppl_bandits._utils._files import replacing
from ppl_bandits.errors import InputError

FORMAT = "ppl_bandits search"
VERSION = 1

type Entry = dict[str, Any]


def _line(entry: Entry) -> bytes:
    return json.dumps(entry, allow_nan=False).encode() + b"\n"


def read(path: Path) -> tuple[Entry, list[Entry]] | None:
    """The settings and events, or None if the search has yet to begin."""
    if not path.exists() or not (content := path.read_bytes()):
        return None
    lines, entries = content.split(b"\n"), []
    for number, line in enumerate(lines, 1):
        try:
            entries += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError) as error:
            # What follows the last line break may have been cut short by a crash.
            if number < len(lines):
                raise InputError(
                    f"{path} is damaged at line {number}, or is not a saved search."
                ) from error
    if not entries or entries[0].get("format") != FORMAT:
        raise InputError(f"{path} is not a saved search.")
    if entries[0].get("version") != VERSION:
        raise InputError(
            f"{path} is in format {entries[0].get('version')!r}, and this release reads "
            f"format {VERSION}. Upgrade ppl_bandits."
        )
    return entries[0], entries[1:]


def write(path: Path, settings: Entry, events: list[Entry]) -> None:
    with replacing(path) as file:
        file.writelines(map(_line, [{"format": FORMAT, "version": VERSION} | settings, *events]))


def append(path: Path, event: Entry) -> None:
    """Add a whole line or, if the disk is full, nothing."""
    with path.open("r+b", buffering=0) as file:
        end, line = file.seek(0, os.SEEK_END), _line(event)
        if file.write(line) != len(line):
            file.truncate(end)
            raise OSError(f"There is no room on the disk for more of {path}.")

"""Puts the example models in the site, so that links to them work there as in a clone."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files


def on_files(files: Files, config: Any) -> Files:
    root = Path(__file__).parents[1]
    for path in root.glob("models/*.py"):
        files.append(File.generated(config, f"source/{path.name}.txt", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **unused: Any) -> str:
    return re.sub(r"\]\(\.\./models/(\w+\.py)\)", r"](source/\1.txt)", markdown)

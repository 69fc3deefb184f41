"""Puts the example models and the benchmarks' pages in the site, so links work as in a clone."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page


def on_files(files: Files, config: Any) -> Files:
    root = Path(__file__).parents[1]
    for path in root.glob("models/*.py"):
        files.append(File.generated(config, f"source/{path.name}.txt", abs_src_path=str(path)))
    for path in root.glob("benchmarks/*.md"):
        files.append(File.generated(config, f"benchmarks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **unused: Any) -> str:
    top = "../" * page.file.src_uri.count("/")
    markdown = markdown.replace("](../docs/", f"]({top}")
    markdown = markdown.replace("](../benchmarks/", f"]({top}benchmarks/")
    return re.sub(r"\]\(\.\./models/(\w+\.py)\)", rf"]({top}source/\1.txt)", markdown)

"""Runs the Python examples of each page, in order."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


# The next test runs experiment.md.
@pytest.mark.parametrize("page", [x for x in EXAMPLES if EXAMPLES[x] and x != "experiment.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)


def test_the_experiments_command_reports_what_its_agent_learnt(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(EXAMPLES["experiment.md"]), names := {})
    capsys.readouterr()
    (command,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/experiment.md").read_text(), re.S)
    status, out, _ = run(*command.replace("\\\n", "").split()[1:], "--json")
    best = json.loads(out)["arms"][0]
    assert status == 0 and (tmp_path / "report.html").exists()
    assert (best["arm"], best["pulls"]) == ("quote", names["summary"].loc["quote", "pulls"])


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("benchmarks/*.md"))], ids=lambda x: x.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""Runs each page's `python` blocks in order, then its `sh` blocks, but no `console` block."""

import re
import shlex

import pytest
from support import ROOT, run, run_cli
from warm import warm_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples(page, tmp_path):
    place = dict(python=warm_python(), cwd=tmp_path)
    (script := tmp_path / "examples.py").write_text("\n".join(blocks(page, "python")))
    run(warm_python(), script, env={"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
        assert program == "torchshim" and run_cli(*arguments, **place).stdout


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
                ]

"""The code in the manual and in docstrings runs, and the manual's links lead somewhere."""

import doctest
import pathlib
import re

import pytest
import support

import tf_sparse_ops as tso

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    script = tmp_path / "page.py"  # AutoGraph needs the source in a file.
    script.write_text("\n".join(code_of(page)))
    assert "assert " in script.read_text()
    monkeypatch.chdir(tmp_path)
    if "MirroredStrategy" in script.read_text():  # Two strategies in a process share their keys.
        support.run_python("import runpy; runpy.run_path('page.py')")
        return
    exec(compile(script.read_text(), script, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("module", [tso._variables.slice_variable, tso.optimizers._slice_optimizer])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted > 0
    assert result.failed == 0


def test_the_reference_names_every_op():
    text = (ROOT / "docs/ops.md").read_text()
    assert [
        op for op in tso.raw_ops.__all__ if f"`{op.removeprefix('ResourceSliceApply')}`" not in text
    ] == []

"""The code in the manual and in docstrings runs, and the manual's links lead somewhere."""

import doctest
import pathlib
import re

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from processes import run_python

import tf_sparse_ops as tso
from build_tools import target
from tools import make_reference

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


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
        run_python("import runpy; runpy.run_path('page.py')")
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


PUBLIC = [
    getattr(module, name)
    for module in (tso, tso.callbacks, tso.compat, tso.distribute, tso.layers, tso.optimizers)
    for name in module.__all__
    if callable(getattr(module, name)) and name != "library_path"
]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_everything_public_has_an_example_that_holds(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"keras": keras, "np": np, "tf": tf, "tso": tso}
    examples = doctest.DocTestParser().get_doctest(public.__doc__, names, "", None, None)
    result = doctest.DocTestRunner().run(examples)
    assert (result.attempted > 0, result.failed) == (True, 0)
    assert "Args:" in public.__doc__ or issubclass(public, Warning)


@pytest.mark.skipif(
    support.KERAS_3_12 or not tf.__version__.startswith("{}.{}.".format(*target.SUPPORTED[-1])),
    reason="The page shows the arguments of the newest Keras and TensorFlow.",
)
def test_the_reference_is_current():
    is_current = make_reference.PAGE.read_text() == make_reference.page()
    assert is_current, "Run python -m tools.make_reference."


def test_the_page_of_ops_names_every_op():
    text = (ROOT / "docs/ops.md").read_text()
    assert [
        op for op in tso.raw_ops.__all__ if f"`{op.removeprefix('ResourceSliceApply')}`" not in text
    ] == []

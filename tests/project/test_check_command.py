"""`python -m tf_sparse_ops.check` passes, and fails when a kernel is wrong."""

import re
import subprocess
import sys

import pytest
import tensorflow as tf

import tf_sparse_ops as tso
from tf_sparse_ops._private import library
from tf_sparse_ops.check.__main__ import main


def test_it_passes_in_another_folder_and_names_the_versions(tmp_path):
    command = [sys.executable, "-m", "tf_sparse_ops.check"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"tf_sparse_ops {tso.__version__}" in done.stdout
    assert f"TensorFlow {tf.__version__}" in done.stdout
    assert int(re.search(r"(\d+) passed, 0 failed", done.stdout)[1]) >= 45


def wrong_update(kernel):
    return lambda *args, **kwargs: tf.group(kernel(*args, **kwargs), kernel(*args, **kwargs))


def wrong_results(kernel):
    def off(x):
        return x + 0.02 if x.dtype.is_floating else x

    return lambda *args, **kwargs: tf.nest.map_structure(off, kernel(*args, **kwargs))


@pytest.mark.parametrize(
    ("op", "plant", "family"),
    [
        ("resource_slice_update_many", wrong_update, "slices-bfloat16"),
        ("resource_slice_update_many", wrong_update, "rows"),
        ("resource_slice_read", wrong_results, "copies"),
        ("resource_look_up_many", wrong_results, "collection"),
        ("resource_look_up_many", wrong_results, "int8"),
    ],
)
def test_a_planted_wrong_result_fails(monkeypatch, capsys, op, plant, family):
    monkeypatch.setattr(library.load(), op, plant(getattr(library.load(), op)))
    assert main(["--family", family, "--mode", "graph"]) == 1
    assert re.search(rf"{family} +graph +FAILED: .* is wrong in", capsys.readouterr().out)


def test_an_error_is_reported_and_the_rest_still_runs(monkeypatch, capsys):
    def broken(*_, **__):
        raise tf.errors.InternalError(None, None, "an illegal address")

    monkeypatch.setattr(library.load(), "tensor_hash_rows", broken)
    assert main(["--family=hashes", "--family=copies", "--mode=eager"]) == 1
    assert re.search(
        r"FAILED: .*an illegal address\n.*copies +eager +passed", capsys.readouterr().out
    )

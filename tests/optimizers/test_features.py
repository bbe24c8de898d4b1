"""The feature that docs/architecture.md shows needs nothing but its line in `FEATURES`."""

import pathlib
import re
import textwrap

from processes import run_python

import tf_sparse_ops as tso

PAGE = pathlib.Path(__file__).parents[2] / "docs/architecture.md"

# Importing the package reads `FEATURES`, so a copy of it is given the new file and line.
PROGRAM = """
import pathlib, shutil, sys
original, folder, feature = map(pathlib.Path, sys.argv[1:3] + ["row_counts.py"])
features = shutil.copytree(original, folder / "tf_sparse_ops") / "optimizers/_features"
(features / feature).write_text(
    "from tf_sparse_ops._variables import access\\n"
    "from tf_sparse_ops.optimizers._step.step import Feature\\n" + sys.argv[3]
)
with open(features / "__init__.py", "a") as listing:
    listing.write("from . import row_counts; FEATURES += (row_counts.RowCounts,)")
sys.path.insert(0, str(folder))

from processes import run_python
import keras, numpy as np, tensorflow as tf, tf_sparse_ops as tso

def build(rows=4, **options):
    model = keras.Sequential([keras.Input([], dtype="int32"), tso.layers.Embedding(rows, 2)])
    model.compile(tso.optimizers.SGD(count_rows=True), "mse", **options)
    return model

def counts(model):
    return model.optimizer.variables[-1].numpy().tolist()

for xla in (True, False):
    model = build(jit_compile=xla)
    for ids in ([0, 1, 1], [1, 3, 3]):
        model.train_on_batch(np.array(ids), np.ones((3, 2)))
    assert counts(model) == [1, 2, 0, 1]

model.save(folder / "m.keras")
assert counts(keras.models.load_model(folder / "m.keras")) == [1, 2, 0, 1]
restored = build()
tf.train.Checkpoint(restored).read(tf.train.Checkpoint(model).write(folder / "c"))
assert counts(restored) == [1, 2, 0, 1]

model.optimizer.reset_rows(model.weights[0], [3])
assert counts(model) == [1, 2, 0, 0]

grown = build(rows=5)
grown.optimizer.carry_over(model.optimizer, [(*model.weights, *grown.weights, [1, -1, 0, 2, 1])])
assert counts(grown) == [2, 0, 1, 0, 2]

(report,) = tso.explain(grown, np.array([0]), np.ones((1, 2)))
print(report.state_bytes)
"""


def test_its_state_is_saved_reset_carried_over_and_explained(tmp_path):
    (code,) = re.findall(
        r"^   class RowCounts.*?(?=```)", PAGE.read_text(), re.DOTALL | re.MULTILINE
    )
    package = pathlib.Path(tso.__file__).parent
    assert run_python(PROGRAM, package, tmp_path, textwrap.dedent(code)) == "20\n"

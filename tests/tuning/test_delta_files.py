"""The files of deltas: how they are replaced, and what a damaged or crafted one can do."""

import json
import os
import stat
import tracemalloc
import zlib

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from processes import run_python
from support import assert_same_bits

import tf_sparse_ops as tso
from tf_sparse_ops._tuning import delta_file


def base():
    layer = keras.layers.Dense(2, kernel_initializer="ones", name="head")
    return keras.Sequential([keras.Input([3]), layer])


@pytest.fixture
def model():
    model = base()
    slices = tso.select(model, {"kernel": np.s_[[2, 0]], "bias": ...})
    model.compile(tso.optimizers.SliceOptimizer("sgd", slices), "mse")
    slices[0].assign([[1.0, 2.0], [3.0, 4.0]])
    slices[1].assign([123.0, 456.0])
    return model


@pytest.fixture
def path(tmp_path, model):
    tso.save_delta(model, tmp_path / "task.h5")
    return tmp_path / "task.h5"


def assert_refused(path, message):
    with pytest.raises(ValueError, match=message):
        tso.load_delta(model := base(), path)
    for actual, expected in zip(model.get_weights(), base().get_weights(), strict=True):
        assert_same_bits(actual, expected)


def assert_loads(path):
    tso.load_delta(model := base(), path)
    assert model.get_weights()[0].tolist() == [[3, 4], [1, 1], [1, 2]]


def test_a_damaged_file_is_refused(path):
    data = path.read_bytes()
    for length in (0, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        assert_refused(path, "truncated")
    path.write_bytes(data.replace(np.float32(456).tobytes(), np.float32(457).tobytes()))
    assert_refused(path, "checksum of the values for .*head/bias is wrong")
    path.write_bytes(data.replace(b'"position": 0', b'"position": 1'))
    assert_refused(path, "checksum of the list of weights is wrong")


def test_a_changed_byte_is_refused_or_harmless(path):
    data, good, refused = path.read_bytes(), delta_file.read(path), 0
    for place in range(0, len(data), 23):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        try:
            delta = delta_file.read(path)
        except ValueError as error:
            refused += str(path) in str(error)
            continue
        assert delta.weights == good.weights
        for entry, expected in zip(delta.entries, good.entries, strict=True):
            assert_same_bits(entry.values, expected.values)
    assert refused > 40


def test_other_files_and_later_formats_are_refused(path, tmp_path):
    with h5py.File(path, "r+") as file:
        file.attrs["tf_sparse_ops_delta"] = 99
    assert_refused(path, "format 99.*newer")
    base().save_weights(tmp_path / "model.weights.h5")
    assert_refused(tmp_path / "model.weights.h5", "not one that save_delta wrote")
    with pytest.raises(FileNotFoundError, match="absent"):
        tso.load_delta(base(), tmp_path / "absent.h5")


@pytest.mark.parametrize("way", ["storage", "link", "virtual"])
def test_values_never_come_from_another_file(path, tmp_path, way):
    with h5py.File(path, "r+") as file, h5py.File(tmp_path / "other.h5", "w") as other:
        other["values"] = values = file["values/0"][()]
        (tmp_path / "raw").write_bytes(values.tobytes())
        del file["values/0"]
        if way == "storage":
            external = [(str(tmp_path / "raw"), 0, values.size)]
            file.create_dataset("values/0", values.shape, "uint8", external=external)
        elif way == "link":
            file["values/0"] = h5py.ExternalLink(other.filename, "values")
        else:
            layout = h5py.VirtualLayout(values.shape, "uint8")
            layout[:] = h5py.VirtualSource(other["values"])
            file.create_virtual_dataset("values/0", layout)
    assert_refused(path, "in the file itself|is a link")


@pytest.mark.parametrize("name", ["values/0", "manifest"])
def test_an_array_that_claims_a_huge_size_is_refused(path, name):
    with h5py.File(path, "r+") as file:
        del file[name]
        file.create_dataset(name, (2**50,), "uint8", chunks=(1024,))
    assert_refused(path, "is corrupt")


def rewrite(path, change):
    with h5py.File(path, "r+") as file:
        fields = json.loads(file["manifest"][()].tobytes())
        change(fields)
        del file["manifest"]
        file["manifest"] = np.frombuffer(text := json.dumps(fields).encode(), np.uint8)
        file.attrs["manifest_checksum"] = zlib.crc32(text)


def test_ids_that_unpack_to_a_huge_size_are_not_unpacked(path):
    packed = delta_file.Region.rows((3, 2), np.zeros(10**7, np.int64)).to_config()["indices"]
    rewrite(path, lambda fields: fields["entries"][0]["region"].update(indices=packed))
    tracemalloc.start()
    try:
        assert_refused(path, "is corrupt")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields["entries"][0]["region"].update(indices=[0, 3]),
        lambda fields: fields["entries"][0]["region"].update(shape=[2**40, 2]),
        lambda fields: fields["entries"][1].update(weight=-1),
        lambda fields: fields.pop("weights"),
    ],
)
def test_a_list_of_entries_that_does_not_fit_is_refused(path, change):
    rewrite(path, change)
    assert_refused(path, "is corrupt")


def test_a_full_disk_leaves_the_old_file_and_the_chain(tmp_path):
    run_python(
        """
import os, resource, signal, sys
import keras, numpy as np, pytest, tf_sparse_ops as tso

os.chdir(sys.argv[1])
model, served = (keras.Sequential([keras.Input([64]), keras.layers.Dense(999)]) for _ in range(2))
served.set_weights(model.get_weights())
model.compile(tso.optimizers.SGD(track_changes=True), "mse")
tso.save_delta(model, "task.h5")
model.weights[0].assign(np.ones((64, 999)))
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
signal.signal(signal.SIGXFSZ, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
with pytest.raises(OSError, match="Cannot write task.h5"):
    tso.save_delta(model, "task.h5")
assert os.listdir() == ["task.h5"]
tso.load_delta(served, "task.h5")
tso.save_delta(model, "task.h5")
tso.load_delta(served, "task.h5")
assert (served.get_weights()[0] == 1).all()
""",
        tmp_path,
    )


def test_overwriting_keeps_the_mode_follows_a_link_and_syncs(path, model, monkeypatch):
    synced, link = [], path.with_name("link.h5")
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    link.symlink_to(path)
    path.write_text("old")
    path.chmod(0o640)
    tso.save_delta(model, link)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    assert synced == [path.stat().st_ino, path.parent.stat().st_ino]
    assert_loads(path)


def test_a_file_system_of_tensorflow(model):
    tf.io.gfile.makedirs("ram://deltas")
    for _ in range(2):
        tso.save_delta(model, "ram://deltas/task.h5")
    assert tf.io.gfile.listdir("ram://deltas") == ["task.h5"]
    assert_loads("ram://deltas/task.h5")

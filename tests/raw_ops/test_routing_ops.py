"""The ops that send ids to workers, with all workers played by one process."""

import contextlib

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tf_sparse_ops as tso

LIMIT = 11
batches = st.lists(st.lists(st.integers(-1, LIMIT), max_size=5), max_size=4)


def route(bags, workers, merges=False, mask_zero=False, **changes):
    inputs = {
        "indices": [tf.constant([i for bag in bags for i in bag], tf.int64)],
        "splits": [np.cumsum([0, *map(len, bags)])],
        "limits": [LIMIT],
    }
    return tso.raw_ops.TensorRouteBags(
        **inputs | changes, workers=workers, mask_zero=[mask_zero], merges=[merges]
    )


def receive(messages, pieces, merges=False):
    return tso.raw_ops.TensorReceiveBags(messages=messages, pieces=[pieces], merges=[merges], N=1)


@hypothesis.given(batches, st.integers(1, 4), st.booleans(), st.booleans())
def test_the_pieces_of_a_bag_hold_its_ids(cpu, bags, workers, merges, mask_zero):
    messages, summary, (picks,) = route(bags, workers, merges, mask_zero)
    pieces, is_bad, bad_id = summary.numpy()[:, 0]
    bad = [i for bag in bags for i in bag if not 0 <= i < LIMIT]
    assert (is_bad, bad_id) == (bool(bad), [*bad, 0][0])
    asked = [receive(message[None], pieces, merges) for message in messages]
    found = [[] for _ in bags]
    for bag, worker, piece, _, _ in picks.numpy().T:
        (rows,), (splits,), _ = asked[worker]
        found[bag] += [row * workers + worker for row in rows.numpy()[slice(*splits[piece:][:2])]]
    kept = [sorted(i for i in bag if mask_zero <= i < LIMIT) for bag in bags]
    assert list(map(sorted, found)) == kept
    repeats = sum(one.repeats[0].numpy().sum() for one in asked)
    assert repeats == merges * sum(map(len, kept))


@hypothesis.given(st.integers(0, 7), st.sampled_from([-(2**63), -1, 0, 1, 3, 2**62]), st.booleans())
def test_a_damaged_message_is_refused_or_gives_whole_bags(cpu, place, word, merges):
    messages = route([[1, 2], [2], [5]], 1, merges)[0].numpy()
    messages[0, place] = word
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        (rows,), (splits,), _ = receive(messages, 3, merges)
        assert splits.numpy().tolist() == sorted(splits.numpy())
        assert (splits[0], splits[-1]) == (0, len(rows))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: route([[1, 2]], 2, splits=[[0, 3]]), "splits must rise"),
        (lambda: route([[1, 2]], 2, limits=[]), "limits has shape"),
        (lambda: route([[1, 2]], 2**40), "is above"),
        (lambda: receive([0, 0], 0), "a row from each worker"),
        (lambda: receive([[0, 0]], 2**40), "so many pieces"),
        (lambda: receive([[0, 0]], -1), "does not fit"),
        (lambda: receive([[1, 5, 5, 1]], 1), "does not fit"),
    ],
)
def test_bad_input_is_refused(cpu, call, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call()

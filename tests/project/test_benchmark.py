"""The benchmark runs, and its check that contenders agree can fail. No time is judged here."""

import json
import sys

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import harness


def test_it_writes_a_median_for_each_contender(cpu, tmp_path, monkeypatch):
    options = ["--small", "--rounds", "1", "--json", str(tmp_path / "times.json")]
    monkeypatch.setattr(
        sys,
        "argv",
        [
            "benchmarks",
            *options,
            "--cases",
            "adam_*",
            "exact_step",
            "tables_bags_of_1",
            "tables_int8_lookup",
            "features_step",
            "keys_removing",
            "dense_rows",
            "train_on_batch",
        ],
    )
    command.main()
    times = json.loads((tmp_path / "times.json").read_text())
    assert {"ours", "tf_composed", "keras", "bare_loop"} <= set(times["adam_rows_uniform"])
    assert {"ours", "tf_contiguous"} <= set(times["adam_columns"])
    assert all(median > 0 for case in times.values() for median in case.values())


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [(1, 1.01, "other is"), (1, np.nan, "other is"), (0, 0, "nothing")],
)
def test_contenders_that_disagree_are_an_error(ours, theirs, message):
    def moving(distance):
        return harness.Contender(lambda: None, movement=lambda: np.full(3, distance))

    with pytest.raises(AssertionError, match=message):
        harness.check({"ours": moving(ours), "other": moving(theirs)}, 1e-3)

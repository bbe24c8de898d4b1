"""Trains the model of `recommender.py` on several workers, which divide the table of films.

    python examples/start_workers.py 2 examples/recommender_on_workers.py FOLDER

If it is interrupted, the same command goes on after the last whole epoch. In the end the chief
loads the first checkpoint into a model of its own, and updates that with the workers' deltas.
"""

from __future__ import annotations

import argparse
import pathlib

import numpy as np
import recommender

import tf_sparse_ops as tso


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="for checkpoints and deltas")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--ratings", type=int, help="use only the first so many")
    options = parser.parse_args()
    folder, strategy = options.folder, tso.distribute.MultiWorkerStrategy()
    data, test = recommender.load(options.ratings)

    with strategy.scope():
        model = recommender.ranker(data[0], recommender.our_rows)
        model.compile(recommender.our_optimizer(), "bce")
    if not (folder / "backup").exists():
        tso.distribute.save_checkpoint(model, folder / "first")
    callbacks = [
        tso.callbacks.DeltaCheckpoint(folder / "delta_{epoch}.h5"),
        tso.callbacks.BackupAndRestore(folder / "backup"),
    ]
    speed = recommender.train(model, data, options.epochs, *callbacks)
    scores = model.predict(test[0], recommender.BATCH, verbose=0)

    if strategy.extended.should_checkpoint:  # Only the chief.
        served = recommender.ranker(data[0], recommender.our_rows)
        tso.distribute.load_checkpoint(served, folder / "first")
        for epoch in range(1, options.epochs + 1):
            tso.load_delta(served, folder / f"delta_{epoch}.h5")
        np.testing.assert_allclose(served(test[0]), scores, atol=1e-5)
        quality = recommender.area_under_curve(test[1], scores)
        print(f"Held-out AUC {quality:.4f}, at {speed:,.0f} examples a second.")


if __name__ == "__main__":
    main()

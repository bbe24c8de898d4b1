"""A few jobs in NumPy float64. Between them they use every kind of kernel body."""

from __future__ import annotations

import numpy as np

from .jobs import DOT_BAGS, READ, SUM_BAGS, WRITE, Job

RULES = (READ, WRITE, SUM_BAGS, DOT_BAGS, "Add", "Adam", "RowwiseAdagrad")

# For each tensor that a job writes: which of its elements, and their new values.
Writes = dict[str, tuple[np.ndarray, np.ndarray]]


def writes(job: Job, offsets: np.ndarray) -> Writes:
    old = {name: tensor.double().numpy().ravel() for name, tensor in job.tensors.items()}
    flat = offsets.ravel()
    valid = np.flatnonzero(flat >= 0)
    read = np.where(offsets >= 0, old["var"][offsets], 0)
    if job.rule == READ:
        return {"grad": (np.arange(flat.size), read.ravel())}
    if "splits" in old:
        sizes = np.diff(old["splits"]).astype(int)
        bag_of, weights = np.repeat(np.arange(len(sizes)), sizes), np.c_[old.get("weights", 1)]
        pooled = old["grad"].reshape(len(sizes), -1)
        if job.rule == DOT_BAGS:
            return {"result": (np.arange(len(read)), (read * pooled[bag_of]).sum(axis=1))}
        if job.rule == SUM_BAGS:
            sums = np.zeros_like(pooled)
            np.add.at(sums, bag_of, read * weights)
            return {"grad": (np.arange(sums.size), sums.ravel())}
        old["grad"] = (pooled[bag_of] * weights).ravel()
    if job.rule == WRITE:
        places, last = np.unique(flat[valid[::-1]], return_index=True)
        return {"var": (places, old["grad"][valid[::-1][last]])}

    places, first, inverse = np.unique(flat[valid], return_index=True, return_inverse=True)
    grad = np.bincount(inverse, old["grad"][valid])
    if "clip_value" in old:
        grad = np.clip(grad, -old["clip_value"], old["clip_value"])
    var = old["var"][places]
    if job.rule == "Add":
        return {"var": (places, var + grad)}

    lr, epsilon = old["lr"], old["epsilon"]
    var = var * (1 - lr * old["weight_decay"])
    at = places if job.slots_like_parent else valid[first]
    if job.rule == "RowwiseAdagrad":
        shape = job.tensors["var"].shape if job.slots_like_parent else offsets.shape
        rows, row_of = np.unique(at // int(np.prod(shape[1:])), return_inverse=True)
        accum = old["accum"][rows] + np.bincount(row_of, grad**2) / np.bincount(row_of)
        step = lr * grad / (np.sqrt(accum[row_of]) + epsilon)
        return {"var": (places, var - step), "accum": (rows, accum)}

    beta1, beta2 = old["beta1"], old["beta2"]
    m = beta1 * old["m"][at] + (1 - beta1) * grad
    v = beta2 * old["v"][at] + (1 - beta2) * grad**2
    direction = beta1 * m + (1 - beta1) * grad if "use_nesterov" in job.flags else m
    rate = lr * np.sqrt(1 - old["beta2_power"]) / (1 - old["beta1_power"])
    step = rate * direction / (np.sqrt(v) + epsilon)
    return {"var": (places, var - step), "m": (at, m), "v": (at, v)}

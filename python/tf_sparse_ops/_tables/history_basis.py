"""The few terms that replace all the steps of Adam that a row missed.

The k-th missed step moves a weight by `m * beta1^k / (s * r_k + eps)` times that step's size, where
`s = sqrt(v)` and `r_k = beta2^(k/2)`. As functions of `s / eps`, all these fractions lie close to
the span of a few of them. docs/exact-adam.md has the rest.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

_TOLERANCE = 1e-7  # Of the missed movement, for every gap and every s / eps.
_MOST_CANCELLATION = 20.0  # The kernel sums the terms in float32.
_TERMS_PER_PASS = 4  # As in the kernel.
_MOST_TERMS = 32


@dataclasses.dataclass(frozen=True)
class Basis:
    """`beta1^k / (s * r_k + eps)` is `sum(weights[k - 1] / (s * ratios + eps))`."""

    ratios: np.ndarray
    weights: np.ndarray


def _fit(beta1: float, beta2: float, gaps: int) -> Basis | None:
    k = np.arange(1, gaps + 1)
    decay, ratios = beta1**k, beta2 ** (k / 2)
    if gaps <= _MOST_TERMS:  # Replay each step.
        return Basis(ratios, np.diag(decay))
    scaled = np.concatenate([[0], np.logspace(-3, 3, 60), np.logspace(3.25, 38, 140)])  # s / eps
    shapes = (scaled * ratios[0] + 1) / (scaled * ratios[:, None] + 1)
    steps = decay[:, None] * shapes
    totals = np.cumsum(np.abs(steps), axis=0)
    # Weighing by the whole movement makes the least-squares error a relative one.
    weight = 1 / np.maximum(totals[-1], np.finfo(float).tiny) * np.abs(steps).max()
    residual, chosen = steps * weight, []
    for count in range(1, _MOST_TERMS + 1):
        norms = np.linalg.norm(residual, axis=1)
        chosen.append(int(norms.argmax()))
        if norms.max() > 0:
            direction = residual[chosen[-1]] / norms.max()
            residual = residual - np.outer(residual @ direction, direction)
        # The fit below is slow, and cannot succeed while much is left.
        if (
            count % _TERMS_PER_PASS
            or np.abs(residual).max() > 1e3 * _TOLERANCE * np.abs(steps).max()
        ):
            continue
        terms = shapes[chosen]
        scale = np.linalg.norm(terms * weight, axis=1, keepdims=True) + np.finfo(float).tiny
        solution = np.linalg.lstsq((terms * weight / scale).T, (steps * weight).T, rcond=1e-13)[0]
        weights = (solution / scale).T
        error = np.cumsum(np.abs(weights @ terms - steps), axis=0)
        size = np.cumsum(np.abs(weights) @ terms, axis=0)
        if (error <= _TOLERANCE * totals).all() and (size <= _MOST_CANCELLATION * totals).all():
            return Basis(ratios[chosen], weights)
    return None


@functools.lru_cache(maxsize=16)
def basis(beta1: float, beta2: float, gaps: int) -> Basis:
    """A basis for gaps up to `gaps`, or for as long a gap as these betas allow."""
    with np.errstate(under="ignore", over="ignore"):
        while (fitted := _fit(beta1, beta2, gaps)) is None:
            gaps = max(gaps // 2, _MOST_TERMS)
    return fitted

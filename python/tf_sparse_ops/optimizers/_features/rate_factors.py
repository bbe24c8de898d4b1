"""Another learning rate for some weights, as a multiple of the optimizer's."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from typing import ClassVar

from tf_sparse_ops._private.paths import expression_of, path_of
from tf_sparse_ops._variables.core import weight_of
from tf_sparse_ops.optimizers._step.step import Feature, Step


class RateFactors(Feature):
    """`rate_factors`. A factor follows whatever sets the rate, such as a schedule or a callback."""

    options: ClassVar = {"rate_factors": None}

    @staticmethod
    def accepted(value: object) -> dict[str, float] | None:
        if value is None:
            return None
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise TypeError(
                f"rate_factors = {value!r}, but it must be a dict from regular expressions to "
                'numbers, such as {"head/": 10}.'
            )
        for pattern, factor in value.items():
            expression_of(pattern)
            if not isinstance(factor, numbers.Real) or not 0 < float(factor) < math.inf:
                raise ValueError(
                    f"rate_factors[{pattern!r}] = {factor!r}, but it must be a number above 0."
                )
        return {pattern: float(factor) for pattern, factor in value.items()}

    def prepare(self, step: Step) -> None:
        if not (factors := self.optimizer.rate_factors):
            return
        unused = dict(factors)
        paths = {one: path_of(weight_of(one.variable)) for one in self.trained}
        for one, path in paths.items():
            found = [pattern for pattern in factors if re.search(pattern, path)]
            if len(found) > 1:
                raise ValueError(f"{path} matches {found} in rate_factors, but can have only one.")
            for pattern in found:
                step.rate_factors[one] = factors[pattern]
                unused.pop(pattern, None)
        if unused:
            raise ValueError(
                f"{next(iter(unused))!r} in rate_factors matches no weight that "
                f"{self.optimizer.name} trains. Their paths end with "
                f"{', '.join(list(paths.values())[-3:])}."
            )

    def renamed(self, saved_paths: Mapping[str, str]) -> None:
        # Keras numbers the unnamed layers of a subclassed model anew when it loads one.
        factors = self.optimizer.rate_factors or {}
        then, now = (
            {
                f"^{re.escape(live)}$": factor
                for live, saved in saved_paths.items()
                for pattern, factor in factors.items()
                if re.search(pattern, saved if is_saved else live)
            }
            for is_saved in (True, False)
        )
        if then and then != now:
            vars(self.optimizer)["rate_factors"] = then

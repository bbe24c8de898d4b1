"""Update rules, and the updates that a back end is asked to run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_ops._backends.bags import Bags
from tf_sparse_ops._backends.rounding import Rounding
from tf_sparse_ops._backends.views import Ids, View
from tf_sparse_ops._private import library


@dataclasses.dataclass(frozen=True)
class RuleKind:
    """What a rule has declared in C++. Code that runs rules goes by this, and names none.

    Attributes:
        variables: What it calls the variable and its slots.
        gradient: What it calls the gradient, if it takes one.
        flags: Its boolean options, with their defaults.
        rate: The hyperparameter that weight decay is multiplied by, if any.
        by_rows: Whether its last slot holds one number per row.
        uses_history: Whether it first applies the steps that a row missed.
        sums_repeats: Whether the gradients of a repeated id add up, or the first stands for all.
    """

    variables: list[str]
    gradient: str | None
    flags: dict[str, bool]
    rate: str | None
    by_rows: bool
    uses_history: bool
    sums_repeats: bool


@functools.cache
def rule_kinds() -> dict[str, RuleKind]:
    """Every rule, by its name."""
    return {name: RuleKind(**fields) for name, fields in library.describe_rules().items()}


@dataclasses.dataclass(frozen=True)
class Rule:
    """A rule with its hyperparameters and flags, under the names that it has declared."""

    name: str
    arguments: dict[str, tf.Tensor | bool]

    @property
    def kind(self) -> RuleKind:
        """Its declaration."""
        return rule_kinds()[self.name]


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """One rule, run on one variable or slice.

    Attributes:
        rule: The rule.
        variable: The elements that are trained.
        slots: The rule's state: whole variables, shaped like `variable` or like its first axis.
        gradient: The values for `variable.at(ids)`, if the rule takes any.
        ids: Which part of `variable` and of the slots changes. None means all of it.
        weight_decay: A scalar, or None for no decay.
        bags: If the ids are in bags, `gradient` has one row for each bag.
        clip_value: With `bags`, a scalar to which an id's summed gradient is clipped.
        rounding: How a 16-bit variable is rounded. None means to nearest.
        clock: The arguments of a catch-up as one array, which a kernel can take in their place.
        gradient_sum: In place of `gradient`, a variable that is shaped like `variable`. Each id
            takes its own row of it, and clears that. See `Backend.takes_whole_gradient`.
        row_factors: With `gradient_sum`, what each id's row is multiplied by.
    """

    rule: Rule
    variable: View
    slots: Sequence[View] = ()
    gradient: tf.Tensor | None = None
    ids: Ids | None = None
    weight_decay: tf.Tensor | None = None
    bags: Bags | None = None
    clip_value: tf.Tensor | None = None
    rounding: Rounding | None = None
    clock: tf.Tensor | None = None
    gradient_sum: View | None = None
    row_factors: tf.Tensor | None = None

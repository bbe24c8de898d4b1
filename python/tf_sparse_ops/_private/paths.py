"""The paths of weights, and the regular expressions by which users name them."""

from __future__ import annotations

import re

from tf_sparse_ops._private.aliases import AnyVariable
from tf_sparse_ops._private.keras_names import label


def path_of(weight: AnyVariable) -> str:
    """A weight's path, without the `:0` that tf_keras adds."""
    return label(weight).removesuffix(":0")


def expression_of(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """Compiles a user's pattern, or raises a `ValueError` that says what is wrong with it."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from error

"""The ops themselves, called by keyword as those of `tf.raw_ops` are. See docs/ops.md."""

from __future__ import annotations

import inspect

from tf_sparse_ops import _internals, _library

__all__ = [
    name
    for name, _ in inspect.getmembers(_library.load(), inspect.isfunction)
    if _internals.op_def_registry.get(name)
]

globals().update({name: getattr(_library.load(), name) for name in __all__})

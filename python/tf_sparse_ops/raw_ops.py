"""The ops themselves, called by keyword as those of `tf.raw_ops` are. See docs/ops.md."""

from __future__ import annotations

import inspect

from tf_sparse_ops._private import library, tf_names

__all__ = [
    name
    for name, _ in inspect.getmembers(library.load(), inspect.isfunction)
    if tf_names.op_def_registry.get(name)
]

globals().update({name: getattr(library.load(), name) for name in __all__})

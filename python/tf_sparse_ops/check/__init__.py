"""Checks this installation against NumPy. Run it as `python -m tf_sparse_ops.check`."""

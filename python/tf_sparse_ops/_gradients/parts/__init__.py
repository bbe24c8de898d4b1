"""Computes part of a tensor in a graph from the inputs of the op that would compute all of it.

A weight's gradient is the output of a few ops: a product or a convolution, and then casts, reshapes
and sums. Each has a rule here that gives some elements of its output from some elements of its
inputs. Nothing then uses the op itself, and the graph drops it. An op without a rule is run whole.
"""

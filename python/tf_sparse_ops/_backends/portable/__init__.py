"""The back end made of XLA's own ops, for devices and exports that lack our code."""

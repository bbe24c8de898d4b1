"""The forms of a gradient, and how a slice's is recorded and cut out of its parent's."""

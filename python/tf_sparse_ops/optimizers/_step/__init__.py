"""The step of a fused optimizer, and the interface by which features join it."""

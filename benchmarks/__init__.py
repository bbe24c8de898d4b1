"""Times the package beside TensorFlow, Keras, PyTorch and FBGEMM. See docs/performance.md."""

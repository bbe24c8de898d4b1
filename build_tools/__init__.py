"""The build code behind `pip install`, Bazel and the release. It is not installed."""

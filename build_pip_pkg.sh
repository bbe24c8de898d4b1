#!/usr/bin/env bash
# Builds a wheel into dist/ with Bazel, after ./configure.sh. Arguments go to `bazel build`.
set -euo pipefail
cd "$(dirname "$0")"

fail() {
  echo "$*" >&2
  exit 1
}

configured() { sed -n "s/^$1 = \"\(.*\)\"$/\1/p" configured.bzl; }

[[ -f configured.bzl ]] || fail "Run ./configure.sh first."
export TSO_PYTHON=$(configured PYTHON)
[[ $("$TSO_PYTHON" -m build_tools.target) == "$(configured TENSORFLOW_REQUIREMENT)" ]] ||
  fail "The installed TensorFlow has changed. Run ./configure.sh again."

read -r -a bazel <<<"${BAZEL:-$(command -v bazelisk || command -v bazel)}"
[[ ${#bazel[@]} -gt 0 ]] ||
  fail "bazelisk was not found. Install it (npm install -g @bazel/bazelisk), or use: pip wheel ."

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

"${bazel[@]}" build "$@" //:libraries
# bazel-bin may also hold the libraries of an earlier configuration.
"${bazel[@]}" cquery "$@" --output=files --ui_event_filters=-info --noshow_progress //:libraries |
  xargs cp --target-directory="$stage"

TSO_LIBRARIES=$stage "$TSO_PYTHON" -m pip wheel --quiet --no-deps --wheel-dir "$stage" .
mkdir -p dist
cp "$stage"/*.whl dist/
echo "Built dist/$(basename "$stage"/*.whl)"

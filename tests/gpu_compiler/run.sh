#!/usr/bin/env bash
# Compiles our steps for an H100 with the XLA in TensorFlow's wheel, and checks the result. Needs no GPU.
#
#   tests/gpu_compiler/run.sh PYTHON [OPTIONS FOR PYTEST]   PYTHON has this package and TensorFlow 2.22
set -euo pipefail
python=${1:?Usage: $0 PYTHON [OPTIONS FOR PYTEST]}
here=$(dirname "$0")
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

tensorflow=$("$python" -c '
import importlib.util
print(*importlib.util.find_spec("tensorflow").submodule_search_locations)')
includes=(-isystem"$tensorflow"/include{,/external/highwayhash,/external/farmhash_archive/src})
"${CXX:-g++}" -std=c++17 -DNDEBUG -fPIC -shared -w "${includes[@]}" "$here/compiler.cc" \
  "$tensorflow"/libtensorflow_{cc,framework}.so.2 -Wl,-z,defs -o "$out/compiler.so"
TSO_GPU_COMPILER=$out/compiler.so "$python" -m pytest "$here/check_steps.py" "${@:2}"

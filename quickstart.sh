#!/usr/bin/env bash
# Makes .venv, builds and installs the package there, and runs a first example.
# Needs Python 3.10 or later ($PYTHON) and a C++17 compiler ($CXX).
set -euo pipefail
cd "$(dirname "$0")"

[[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
python=.venv/bin/python

# With TensorFlow in place first, the build needs no second copy of it.
echo "Installing TensorFlow into .venv"
"$python" -m pip install --quiet --no-compile "$("$python" -m build_tools.target)"
echo "Compiling and installing tf_sparse_ops, which takes a few minutes"
"$python" -m pip install --quiet --no-compile ".[test,examples]"

"$python" examples/quickstart.py

#!/usr/bin/env bash
# Finds TensorFlow and CUDA for ./build_pip_pkg.sh. docs/building.md lists the variables it reads.
set -euo pipefail

# Takes $PYTHON, or else the active environment, or else the one that ./quickstart.sh made.
root=$(dirname "$(realpath "$0")")
python=${PYTHON:-python3}
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $root/.venv/bin/python ]]; then
  python=$root/.venv/bin/python
fi
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m build_tools.configure

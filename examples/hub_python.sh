#!/usr/bin/env bash
# Runs Python in an environment with keras-hub, which needs an older Keras than the newest.
# The package is built from this checkout, unless $TSO_WHEEL names a wheel.
set -euo pipefail
root=$(dirname "$(realpath "$0")")/..
venv=$root/.venv-hub

[[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
if [[ -n ${TSO_WHEEL:-} ]] || ! "$venv/bin/pip" show --quiet tf_sparse_ops 2>/dev/null; then
  echo "Installing into .venv-hub, which takes a few minutes"
  install=("$venv/bin/pip" install --quiet --no-compile)
  "${install[@]}" 'tensorflow==2.22.*' keras==3.15.1 'keras-hub==0.32.*' 'tokenizers<1' \
    huggingface_hub hypothesis pytest safetensors tqdm
  "${install[@]}" --force-reinstall --no-deps "${TSO_WHEEL:-$root}"
fi
exec "$venv/bin/python" "$@"

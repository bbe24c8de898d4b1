#!/usr/bin/env bash
# Runs the tests on a release wheel, in a fresh environment for each supported TensorFlow.
#
#   tools/verify_wheel.sh WHEEL [PYTEST ARGUMENTS...]
#
# $TSO_PYTHONS lists two or more Python versions or interpreters, which the environments take in
# turn. $TSO_TENSORFLOWS narrows the TensorFlow versions.
set -euo pipefail
wheel=$(realpath -e "${1:?Usage: $0 WHEEL [PYTEST ARGUMENTS...]}")
shift
cd "$(dirname "$0")/.."
root=$PWD
source tools/toolchains.sh
use_python_tools
unset PYTHONDONTWRITEBYTECODE # Or each process of the tests would compile TensorFlow anew.

read -r -a supported <<<"$(supported_tensorflows)"
read -r -a versions <<<"${TSO_TENSORFLOWS:-${supported[*]}}"
read -r -a pythons <<<"${TSO_PYTHONS:-3.10 3.13}"

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
cd "$stage"

# Leaves a fresh environment in ./venv. The newest TensorFlow comes as the wheel's own dependency;
# the others are `tensorflow-cpu`, beside which the wheel and tf_keras go without dependencies.
install() {
  local version=$1 python=$2
  local pip=("$tools/uv" pip install --quiet --python venv)
  "$tools/uv" venv --quiet --clear --python "$python" venv
  if [[ $version == "${supported[-1]}" ]]; then
    "${pip[@]}" "$wheel[test,examples]"
  else
    printf '%s\n' tensorflow tf_keras >excludes.txt
    "${pip[@]}" --excludes excludes.txt "tensorflow-cpu==$version.*" "$wheel[test,examples]"
    "${pip[@]}" --no-deps "tf_keras==$version.*"
  fi
}

summary=()
status=0
for i in "${!versions[@]}"; do
  install "${versions[i]}" "${pythons[i % ${#pythons[@]}]}"
  name=$(venv/bin/python -c '
import platform, sys, tensorflow as tf, tf_sparse_ops as tso
assert tso.library_path().startswith(sys.prefix), tso.library_path()
print(f"TensorFlow {tf.__version__}, Python {platform.python_version()}")')
  echo "== $name"
  if TSO_CUDA=1 venv/bin/python -m pytest -p no:cacheprovider -n 2 "$root/tests" "$@"; then
    summary+=("passed: $name")
  else
    summary+=("FAILED: $name")
    status=1
  fi
done
printf '%s\n' "${summary[@]}"
exit $status

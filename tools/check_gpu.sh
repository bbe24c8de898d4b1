#!/usr/bin/env bash
# Checks and times the CUDA layer on a GPU. Needs nvcc, NumPy and PyTorch, but neither TensorFlow
# nor a network. docs/gpu.md describes the stages and the environment variables.
#
#   tools/check_gpu.sh                 build for the local card, check, sanitize and time
#   tools/check_gpu.sh --compile-only  build and load, with no GPU
#   tools/check_gpu.sh --simulate      run the checks and the timing code on a simulated grid
set -euo pipefail

mode=${1:-gpu}
if (($# > 1)) || [[ $# == 1 && $mode != --compile-only && $mode != --simulate ]]; then
  echo "Usage: $0 [--compile-only | --simulate]" >&2
  exit 2
fi
python=${PYTHON:-python3}
cxx=${CXX:-g++}
library=${TSO_CUDA_LIBRARY:+$(realpath -e "$TSO_CUDA_LIBRARY")}
root=$(realpath "$(dirname "$0")/..")
out=$(mktemp -d)
trap 'wait; rm -rf "$out"' EXIT
export PYTHONPATH=$root/tools${PYTHONPATH:+:$PYTHONPATH} PYTHONDONTWRITEBYTECODE=1

host_flags=(-fPIC -ffp-contract=off -fno-math-errno -fno-trapping-math)
sources=("$root"/tools/check_gpu/shim.cc "$root"/tf_sparse_ops/{core,cpu}/*.cc)
nvcc=$(command -v "${NVCC:-nvcc}" || true)
arch=sm_90
if [[ $mode == gpu ]]; then
  arch=$("$python" -c 'import torch; print("sm_%d%d" % torch.cuda.get_device_capability())') || {
    echo "$python must have PyTorch and see a GPU. Without one, try --simulate." >&2
    exit 1
  }
fi

echo "== Build"
compiler=
if [[ $mode == --simulate ]]; then
  library=
  sources+=("$root"/tools/check_gpu/simulated.cc "$root"/tests/native/simulated_device.cc)
elif [[ -z $library ]]; then
  [[ -n $nvcc ]] || { echo "No nvcc was found. Put it on PATH or set NVCC." >&2 && exit 1; }
  echo "Compiling for $arch with nvcc $("$nvcc" --version | grep -o 'release [0-9.]*')"
  library=$out/libtso_cuda.so
  "$nvcc" -ccbin "$cxx" -std=c++17 -O3 -lineinfo --fmad=false --expt-relaxed-constexpr \
    -arch="$arch" "${host_flags[@]/#/-Xcompiler=}" -Xcompiler=-fvisibility=hidden -I"$root" \
    -shared "$root/tf_sparse_ops/cuda/cuda.cu" -o "$library" &
  compiler=$!
fi
# The host code is only a yardstick for results, so it is not optimized.
(cd "$out" && "$cxx" -std=c++17 "${host_flags[@]}" -I"$root" -c "${sources[@]}")
[[ -z $compiler ]] || wait "$compiler"
"$cxx" -shared -pthread -Wl,--no-undefined "$out"/*.o \
  ${library:+"$library" -Xlinker -rpath -Xlinker "${library%/*}"} -o "$out/shim.so"

if [[ $mode == --compile-only ]]; then
  "$python" -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1]).tso_run' "$out/shim.so"
  echo "Built and loaded in $SECONDS s. Nothing was run."
  exit 0
fi

# stage NAME SECONDS [LAUNCHER...]: a failure is noted, and the later stages still run.
failures=()
stage() {
  local command=("${@:3}" "$python" -u -m check_gpu "$1" "$out/shim.so")
  [[ $mode == gpu ]] || command+=(--simulate)
  echo "== ${1^}"
  timeout --foreground --kill-after=5 "$2" "${command[@]}" || failures+=("$1 (status $?)")
}

stage results 90
if [[ $mode == --simulate ]]; then
  stage memory 120
elif sanitizer=$(PATH=${nvcc:+${nvcc%/*}:}$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
  # Without PyTorch's cache each tensor is an allocation of its own, so an overrun is seen.
  stage memory 120 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    "$sanitizer" --tool memcheck --report-api-errors no --error-exitcode 1
else
  failures+=("memory (compute-sanitizer was not found)")
fi
stage timing 90

if ((${#failures[@]})); then
  printf 'FAILED: %s\n' "${failures[@]}"
  exit 1
elif [[ $mode == --simulate ]]; then
  echo "The simulation passed in $SECONDS s. Neither a GPU nor compute-sanitizer was used."
else
  echo "Every check passed in $SECONDS s. The speed targets are judged above."
fi

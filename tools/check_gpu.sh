#!/usr/bin/env bash
# Checks and times the CUDA layer on a GPU. Needs nvcc, PyTorch and JAX, but neither TensorFlow nor
# a network. docs/gpu.md describes the stages and the environment variables.
#
#   tools/check_gpu.sh [STAGE...]             build for the local card, and run these stages or all
#   tools/check_gpu.sh --simulate [STAGE...]  the same on a simulated grid, with no GPU
#   tools/check_gpu.sh --compile-only         build and load, with no GPU
set -euo pipefail

declare -A limit=([results]=180 [xla]=120 [timing]=180 [memory]=240)
build_limit=200 link_limit=30 # So that any stage, with its build, takes under 8 minutes.

mode=gpu
if [[ ${1:-} == --compile-only || ${1:-} == --simulate ]]; then mode=$1 && shift; fi
(($#)) || set -- results xla timing memory
for name; do
  [[ ${limit[$name]:-} ]] && continue
  echo "Usage: $0 [--compile-only | --simulate] [results] [xla] [timing] [memory]" >&2
  exit 2
done
python=${PYTHON:-python3}
cxx=${CXX:-g++}
library=${TSO_CUDA_LIBRARY:+$(realpath -e "$TSO_CUDA_LIBRARY")}
root=$(realpath "$(dirname "$0")/..")
json=${TSO_CHECK_JSON:-$root/build/check_gpu}
limited=$root/tools/check_gpu/limited.sh
out=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait; rm -rf "$out"' EXIT
export PYTHONPATH=$root/tools${PYTHONPATH:+:$PYTHONPATH} PYTHONDONTWRITEBYTECODE=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false # JAX shares the card with PyTorch.

nvcc=$(command -v "${NVCC:-nvcc}" || true)
arch=sm_90
if [[ $mode == gpu ]]; then
  arch=$("$python" -c 'import torch; print("sm_%d%d" % torch.cuda.get_device_capability())') || {
    echo "$python must have PyTorch and see a GPU. Without one, try --simulate." >&2
    exit 1
  }
fi

echo "== Build"
compilers=()
host_flags=(-fPIC -ffp-contract=off -fno-math-errno -fno-trapping-math)
start() {
  "$limited" "$build_limit" "$@" &
  compilers+=($!)
}
compile() { start env -C "$out" "$cxx" -std=c++17 "${host_flags[@]}" -I"$root" -c "$@"; }
link() {
  "$limited" "$link_limit" "$cxx" -shared -pthread -Wl,--no-undefined "$@" \
    ${library:+"$library" -Xlinker -rpath -Xlinker "${library%/*}"}
}

if [[ $mode == --simulate ]]; then
  library=
  compile "$root"/tools/check_gpu/simulated.cc "$root"/tests/native/simulated_device.cc
elif [[ -z $library ]]; then
  [[ -n $nvcc ]] || { echo "No nvcc was found. Put it on PATH or set NVCC." >&2 && exit 1; }
  echo "Compiling for $arch with nvcc $("$nvcc" --version | grep -o 'release [0-9.]*')"
  library=$out/libtso_cuda.so
  start "$nvcc" -ccbin "$cxx" -std=c++17 -O3 -lineinfo --fmad=false --expt-relaxed-constexpr \
    -arch="$arch" "${host_flags[@]/#/-Xcompiler=}" -Xcompiler=-fvisibility=hidden -I"$root" \
    -shared "$root/tf_sparse_ops/cuda/cuda.cu" -o "$library"
fi
compile -O2 "$root"/tools/check_gpu/shim.cc "$root"/tf_sparse_ops/core/*.cc
compile "$root"/tf_sparse_ops/cpu/*.cc # Only a yardstick for results, so it is not optimized.
for compiler in "${compilers[@]}"; do wait "$compiler"; done
link "$out"/*.o -o "$out/shim.so"
if [[ $library == "$out"/* ]]; then
  mkdir -p "$root/build" && cp "$library" "$root/build/"
  echo "To skip nvcc until the source changes, set TSO_CUDA_LIBRARY=$root/build/libtso_cuda.so"
fi

if [[ $mode == --compile-only ]]; then
  "$python" -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1]).tso_run' "$out/shim.so"
  echo "Built and loaded in $SECONDS s. Nothing was run."
  exit 0
fi

build_handlers() {
  local headers
  headers=$("$python" -c 'import jax; print(jax.ffi.include_dir())') &&
    link -std=c++17 "${host_flags[@]}" -DTSO_WITH_CUDA -I"$root" -isystem "$headers" \
      "$root/tf_sparse_ops/ffi/handlers.cc" "$out"/*.o -o "$out/handlers.so"
}

# stage NAME [LAUNCHER...]: a failure is noted, and the later stages still run.
failures=()
stage() {
  local command=("${@:2}" "$python" -u -m check_gpu "$1" "$out" "$json/$1.json")
  [[ $mode == gpu ]] || command+=(--simulate)
  "$limited" "${limit[$1]}" "${command[@]}" &
  wait $! || failures+=("$1 (status $?)")
}

mkdir -p "$json"
for name; do
  echo "== Stage $name, at $SECONDS s"
  rm -f "$json/$name.json"
  if [[ $name == xla ]] && ! build_handlers; then
    failures+=("xla (the handler was not built; it needs JAX's headers)")
  elif [[ $name != memory || $mode == --simulate ]]; then
    stage "$name"
  elif sanitizer=$(PATH=${nvcc:+${nvcc%/*}:}$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    # Without PyTorch's cache each tensor is an allocation of its own, so an overrun is seen.
    stage memory env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
      "$sanitizer" --tool memcheck --launch-timeout 0 --report-api-errors no --error-exitcode 1
  else
    failures+=("memory (compute-sanitizer was not found)")
  fi
done

echo "The findings are in $json."
if ((${#failures[@]})); then
  printf 'FAILED: %s\n' "${failures[@]}"
  exit 1
elif [[ $mode == --simulate ]]; then
  echo "The simulation passed in $SECONDS s. Neither a GPU nor compute-sanitizer was used."
else
  echo "Every check passed in $SECONDS s. Any speed targets are judged above."
fi

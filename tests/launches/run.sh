#!/usr/bin/env bash
# Counts the CUDA layer's stream operations, by linking it to a stand-in for the runtime. Needs no GPU.
#
#   tests/launches/run.sh [OBJECT]   OBJECT is cuda.cu, compiled. Without it, that is done here.
#
# $CUDA_HOME is a CUDA 12 toolkit, and $CXX the host compiler.
set -euo pipefail
object=${1:+$(realpath -e "$1")}
cd "$(dirname "$0")/../.."
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

nvcc=("${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" -ccbin "${CXX:-g++}" -std=c++17 -I. -arch=sm_90)
if [[ -z $object ]]; then
  object=$out/cuda.o
  "${nvcc[@]}" --expt-relaxed-constexpr -c tf_sparse_ops/cuda/cuda.cu -o "$object"
fi
"${nvcc[@]}" --cudart=none --cudadevrt=none --no-device-link "$object" tests/launches/*.cc \
  tests/native/main.cc tf_sparse_ops/core/region_spec.cc tf_sparse_ops/cpu/isa.cc -o "$out/test"
"$out/test" launches.

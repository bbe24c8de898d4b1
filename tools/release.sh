#!/usr/bin/env bash
# Builds one manylinux wheel, for every supported TensorFlow and GPU, into dist/.
# tools/verify_wheel.sh tests it. Toolchains and objects are kept in $TSO_WORK.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/toolchains.sh
use_python_tools
use_cuda
unset TSO_CUDA_ARCHS TSO_PYTHON

# Only the headers and the framework library are used, so the dependencies are left out.
tensorflow_prefix() {
  "$tools/uv" venv --quiet --python "$tools/python" "$1"
  "$tools/uv" pip install --quiet --python "$1" --no-deps "$2"
}

pythons=()
for version in $(supported_tensorflows); do
  prefix=$work/tensorflow-$version
  install_once "$prefix" tensorflow_prefix "$prefix" "tensorflow-cpu==$version.*"
  pythons+=("$prefix/bin/python")
done

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# g++ 12 uses symbols that the libstdc++ of manylinux lacks, hence the static copy.
CXX=$CUDA_HOME/bin/x86_64-conda-linux-gnu-g++ LDFLAGS="-static-libstdc++ -s" \
  "$tools/python" -m build_tools.libraries --output "$stage/lib" --cache "$work/objects" \
  "${pythons[@]}"
# The compiler adds its own prefix to the search path.
for library in "$stage"/lib/*.so; do "$tools/patchelf" --set-rpath '$ORIGIN' "$library"; done

TSO_LIBRARIES=$stage/lib "$tools/uv" build --quiet --wheel --python "$tools/python" \
  --out-dir "$stage/raw"
PATH=$tools:$PATH "$tools/auditwheel" repair --exclude libtensorflow_framework.so.2 \
  --plat manylinux_2_27_x86_64 --only-plat --wheel-dir "$stage/repaired" "$stage"/raw/*.whl

mkdir -p dist
cp "$stage"/repaired/*.whl dist/
echo "Built dist/$(basename "$stage"/repaired/*.whl)"

# Sourced, in the root of the checkout, by the release scripts and CI. Each function installs a
# toolchain into the work folder, once, and sets the variables that select it.

work=$(realpath -m "${TSO_WORK:-${XDG_CACHE_HOME:-$HOME/.cache}/tf_sparse_ops}")
mkdir -p "$work"

# install_once PREFIX COMMAND...: runs the command unless the same one has already made the prefix.
install_once() {
  local prefix=$1
  shift
  if [[ -f $prefix/.installed && $(<"$prefix/.installed") == "$*" ]]; then return; fi
  rm -rf "$prefix"
  "$@"
  echo "$*" >"$prefix/.installed"
}

conda_prefix() {
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed on PATH, to install the toolchains from conda-forge." >&2
    exit 1
  fi
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

pip_prefix() {
  "${PYTHON:-python3}" -m venv "$1"
  "$1/bin/python" -m pip install --quiet "${@:2}"
}

# Sets `tools` to a folder with python, uv, auditwheel and patchelf.
use_python_tools() {
  install_once "$work/tools" pip_prefix "$work/tools" \
    uv==0.13.15 auditwheel==6.8.2 patchelf==0.19.3.0
  tools=$work/tools/bin
}

# CUDA 12 as in TensorFlow's own wheels, with a g++ that builds against glibc 2.17.
use_cuda() {
  install_once "$work/cuda" conda_prefix "$work/cuda" \
    cuda-version=12.8 cuda-nvcc cuda-cudart-static cuda-cccl gxx_linux-64=12 sysroot_linux-64=2.17
  export TSO_CUDA=1 CUDA_HOME=$work/cuda
}

# bazelisk, given a Bazel from conda-forge so that it has nothing to download.
use_bazelisk() {
  local bazel=$work/bazel
  install_once "$bazel" conda_prefix "$bazel" "bazel=$(<.bazelversion)"
  install_once "$work/bazelisk" npm install --silent --prefix "$work/bazelisk" \
    @bazel/bazelisk@1.28.1
  export USE_BAZEL_VERSION=$bazel/bin/bazel-real JAVA_HOME=$bazel/lib/jvm
  # This Bazel's helper programs find their libraries only from inside its prefix.
  export BAZEL="$work/bazelisk/node_modules/.bin/bazelisk --batch --output_user_root=$bazel/share/bazel"
}

# Prints the supported minor versions of TensorFlow, oldest first.
supported_tensorflows() {
  "$tools/python" -c '
from build_tools.target import SUPPORTED
print(*(f"{major}.{minor}" for major, minor in SUPPORTED))'
}

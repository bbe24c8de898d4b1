"""The sources and flags of every build. Python runs this file too, so it holds only constants."""

HEADERS = ["tf_sparse_ops/**/*.h"]

CXX_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-Wall", "-Wextra"]

# Code that knows no TensorFlow. It picks its instruction set at run time, so there is no -march.
# Without contraction each set gives the same bits; the last two flags let the loops vectorize.
CORE_SOURCES = ["tf_sparse_ops/core/*.cc", "tf_sparse_ops/cpu/*.cc"]
CORE_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]

# Code that is compiled for each minor version of TensorFlow.
OPS_SOURCES = ["tf_sparse_ops/ops/*.cc", "tf_sparse_ops/kernels/*.cc", "tf_sparse_ops/ffi/*.cc"]
OPS_FLAGS = ["-O2", "-ffp-contract=off", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64"]
OPS_CUDA_FLAGS = ["-DTSO_WITH_CUDA"]
OPS_EXPORTS = "build_tools/ops_exports.lds"
OPS_LINK_FLAGS = ["-pthread", "-ldl", "-Wl,-z,defs", "-Wl,-rpath,$ORIGIN"]
OPS_LIBRARY = "libtso_ops_tf{}_{}.so"

# The device code is one library for all versions. It holds a private copy of the CUDA runtime,
# so it loads without a driver and never binds to the cuda* symbols that TensorFlow exports.
CUDA_SOURCES = ["tf_sparse_ops/cuda/*.cu"]
CUDA_FLAGS = [
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--fmad=false",
    "--expt-relaxed-constexpr",
    "--threads=0",
    "-Wno-deprecated-gpu-targets",
    "-Xfatbin=-compress-all",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
]
CUDA_EXPORTS = "build_tools/cuda_exports.lds"
CUDA_LIBRARY = "libtso_cuda.so"
CUDA_LINK_FLAGS = [
    "--shared",
    "--cudart=static",
    "-Wno-deprecated-gpu-targets",
    "-Xlinker=-z,defs,-soname," + CUDA_LIBRARY,
]

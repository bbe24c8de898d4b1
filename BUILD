# Builds the shared libraries. ./build_pip_pkg.sh puts them into a wheel.

load("//:configured.bzl", "NVCC", "NVCC_ARCHITECTURE_FLAGS", "TENSORFLOW_MINOR")
load(
    "//:build_tools/recipe.bzl",
    "CORE_FLAGS",
    "CORE_SOURCES",
    "CUDA_EXPORTS",
    "CUDA_FLAGS",
    "CUDA_LIBRARY",
    "CUDA_LINK_FLAGS",
    "CUDA_SOURCES",
    "CXX_FLAGS",
    "HEADERS",
    "OPS_CUDA_FLAGS",
    "OPS_EXPORTS",
    "OPS_FLAGS",
    "OPS_LIBRARY",
    "OPS_LINK_FLAGS",
    "OPS_SOURCES",
)

ops_library = OPS_LIBRARY.format(TENSORFLOW_MINOR[0], TENSORFLOW_MINOR[1])

cuda_libraries = [CUDA_LIBRARY] if NVCC else []

# Named as linker inputs and not as sources, so that Bazel's folders stay out of the search path.
linked_libraries = cuda_libraries + ["@tensorflow//:libtensorflow_framework.so.2"]

filegroup(
    name = "libraries",
    srcs = [ops_library] + cuda_libraries,
)

cc_library(
    name = "core",
    srcs = glob(CORE_SOURCES),
    hdrs = glob(HEADERS),
    copts = CXX_FLAGS + CORE_FLAGS,
    linkstatic = True,
)

cc_binary(
    name = ops_library,
    srcs = glob(OPS_SOURCES),
    additional_linker_inputs = linked_libraries + [OPS_EXPORTS],
    copts = CXX_FLAGS + OPS_FLAGS + (OPS_CUDA_FLAGS if NVCC else []),
    linkopts = ["$(location {})".format(library) for library in linked_libraries] +
               ["-Wl,--version-script=$(location {})".format(OPS_EXPORTS)] +
               [flag.replace("$", "$$") for flag in OPS_LINK_FLAGS],
    linkshared = True,
    deps = [
        ":core",
        "@tensorflow//:headers",
    ],
)

# The object is a target of its own, since tests/launches/run.sh links it to another runtime.
[genrule(
    name = "cuda_object",
    srcs = glob(CUDA_SOURCES + HEADERS),
    outs = ["cuda.o"],
    cmd = " ".join(
        [NVCC, "-I.", "-c"] + CUDA_FLAGS + NVCC_ARCHITECTURE_FLAGS +
        ["$(location {})".format(source) for source in glob(CUDA_SOURCES)] + ["-o $@"],
    ),
) for library in cuda_libraries]

[genrule(
    name = "cuda",
    srcs = ["cuda.o", CUDA_EXPORTS],
    outs = [library],
    cmd = " ".join(
        [NVCC] + CUDA_LINK_FLAGS +
        ["-Xlinker=--version-script=$(location {})".format(CUDA_EXPORTS), "$(location cuda.o) -o $@"],
    ),
) for library in cuda_libraries]

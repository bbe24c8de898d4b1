# The installed TensorFlow package.

cc_library(
    name = "headers",
    hdrs = glob(["include/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)

exports_files(["libtensorflow_framework.so.2"])

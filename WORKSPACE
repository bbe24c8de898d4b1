workspace(name = "tf_sparse_ops")

load("//:configured.bzl", "TENSORFLOW_DIRECTORY")  # Written by ./configure.sh.
load("//:build_tools/builtin_rules.bzl", "use_builtin_rules")

use_builtin_rules()

new_local_repository(
    name = "tensorflow",
    build_file = "//:build_tools/tensorflow.BUILD",
    path = TENSORFLOW_DIRECTORY,
)

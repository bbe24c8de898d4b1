"""Lets the build run without a network.

Bazel's own tools load three rule sets that it would download. In Bazel 7 the parts they use only
forward to built-in rules, so local repositories that do the same take their place.
"""

def _write_repository(context):
    for path, text in context.attr.files.items():
        context.file(path, text)

_repository = repository_rule(_write_repository, attrs = {"files": attr.string_dict()})

def _forward(*rules):
    template = "def {0}(**arguments):\n    native.{0}(**arguments)\n"
    return "".join([template.format(rule) for rule in rules])

_BZL_LIBRARY = """
def bzl_library(name, srcs = [], deps = [], **arguments):
    native.filegroup(name = name, srcs = srcs + deps, **arguments)
"""

def use_builtin_rules():
    _repository(name = "rules_cc", files = {
        "cc/BUILD": "",
        "cc/defs.bzl": _forward("cc_binary", "cc_library", "cc_toolchain", "cc_toolchain_suite"),
    })
    _repository(name = "rules_python", files = {
        "python/BUILD": "",
        "python/defs.bzl": _forward("py_binary", "py_library", "py_test"),
    })
    _repository(name = "bazel_skylib", files = {"BUILD": "", "bzl_library.bzl": _BZL_LIBRARY})

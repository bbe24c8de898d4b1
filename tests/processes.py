"""Runs Python code in other processes, which start with no trace of this package.

They are forked from one server that has imported TensorFlow and Keras but run no op, since those
imports take far longer than what most tests then do.
"""

import multiprocessing
import os
import pathlib
import runpy
import sys
import tempfile

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras"])


def _main(script, arguments, environment, out, errors):
    assert "tf_sparse_ops" not in sys.modules
    os.environ.clear()
    os.environ.update(environment)
    for number, path in [(1, out), (2, errors)]:
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv[1:] = arguments
    runpy.run_path(script, run_name="__main__")


def start(script, *arguments, out, errors, **environment):
    """Starts the file `script`, with its two streams going to the files `out` and `errors`."""
    for path in (out, errors):
        path.write_text("")
    given = (str(script), list(map(str, arguments)), os.environ | environment, out, errors)
    process = _CONTEXT.Process(target=_main, args=given, daemon=True)
    process.start()
    return process


def run_python(code, *arguments, **environment):
    """Runs `code` in a new process and returns what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        script, out, errors = (pathlib.Path(folder, name) for name in ("main.py", "out", "errors"))
        script.write_text(code)
        process = start(script, *arguments, out=out, errors=errors, **environment)
        process.join(600)
        process.kill()
        assert process.exitcode == 0, errors.read_text()[-3000:]
        return out.read_text()

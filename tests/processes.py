"""Runs Python code in other processes, which start with no trace of this package.

They are forked from one server that has imported TensorFlow and Keras but run no op, since those
imports take far longer than what most tests then do.
"""

import json
import multiprocessing
import os
import pathlib
import runpy
import sys
import tempfile
import time

import portpicker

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


class Cluster:
    """Processes on loopback that run the file `script`. Its first argument is `folder`."""

    def __init__(self, script, folder, **jobs):
        self.script, self.folder, self.processes = script, folder, []
        self.spec = {
            job: [f"localhost:{portpicker.pick_unused_port()}" for _ in range(n)]
            for job, n in jobs.items()
        }

    def start(self, job, index, *arguments):
        config = json.dumps({"cluster": self.spec, "task": {"type": job, "index": index}})
        log = self.folder / f"{job}{index}.log"
        environment = {"TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": "", "no_proxy": "localhost"}
        process = start(self.script, self.folder, *arguments, out=log, errors=log, **environment)
        self.processes.append(process)
        return process

    def logs(self):
        return "\n".join(
            f"{path.name}: {path.read_text()[-3000:]}" for path in self.folder.glob("*.log")
        )

    def wait(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            failed = any(process.exitcode not in (None, 0) for process in self.processes)
            assert not failed, self.logs()
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

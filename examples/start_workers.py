"""Runs a Python program as several workers on this machine. If one fails, it ends the others."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("localhost", 0))) for _ in range(count)
        ]
        return [f"localhost:{server.getsockname()[1]}" for server in servers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="the number of workers")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what follows `python`")
    options = parser.parse_args()
    if options.count < 1 or not options.program:
        parser.error("Give a count of at least 1, and then a program.")
    cluster, workers = {"worker": free_addresses(options.count)}, []
    try:
        for index in range(options.count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = os.environ | {"TF_CONFIG": config, "no_proxy": "localhost"}
            workers.append(subprocess.Popen([sys.executable, *options.program], env=environment))
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    sys.exit(main())

"""The part of tools/check_gpu.sh that needs neither a compiler nor a GPU."""

import pathlib
import subprocess

import pytest

LIMITED = pathlib.Path(__file__).parents[2] / "tools/check_gpu/limited.sh"


@pytest.mark.parametrize(("ending", "status"), [("sleep 60", 137), ("exit 3", 3)])
def test_a_stage_leaves_no_process_behind(ending, status):
    # The child holds the pipe, so the output ends only when it has died.
    stage = f"trap '' TERM; (sleep 20; echo alive) & {ending}"
    done = subprocess.run([LIMITED, "1", "bash", "-c", stage], stdout=subprocess.PIPE, check=False)
    assert (done.returncode, done.stdout) == (status, b"")

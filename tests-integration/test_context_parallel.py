"""The context-parallel example, as two gloo ranks on this machine under the emulator."""

import os
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "context_parallel.py"


def test_two_ranks_match_one_process():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    result = subprocess.run(
        [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLE],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    passed = {line.split(":")[0] for line in result.stdout.splitlines() if line.endswith(", ok")}
    assert passed == {
        f"rank {rank} {name}" for rank in (0, 1) for name in ("out", "dq", "dk", "dv")
    }

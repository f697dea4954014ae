"""Starts two ranks on this machine."""

import os
import subprocess
import sys

from tests import ROOT


def torchrun(module, *arguments, on_gpu=False):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={1 if on_gpu else 2}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", module]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    settings |= {"NCCL_SOCKET_IFNAME": "lo"} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [*command, *arguments], cwd=ROOT, env=os.environ | settings, capture_output=True, text=True, timeout=500
    )

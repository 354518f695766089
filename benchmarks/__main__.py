"""Every speed benchmark, on whatever device is present. Each gets a process, and so a clean memory."""

import os
import subprocess
import sys

# PyTorch shares the GPU with JAX here.
environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
names = ("steps", "whole_model", "architectures", "attached", "saving", "serving", "paging")
failed = [name for name in names if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"], env=environment)]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

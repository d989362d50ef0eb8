"""The programs that are traced on a real GPU."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def build_native(binary):
    subprocess.run(["nvcc", "-arch=native", "-w", HERE / "native.cu", "-o", binary, "-lcuda"], check=True)
    return binary


def command_for(name, native):
    """A job of jobs.py by its name, or `native COMMAND`."""
    if name.startswith("native"):
        return [native, name.removeprefix("native")]
    return [sys.executable, HERE / "jobs.py", name]

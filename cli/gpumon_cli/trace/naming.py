"""The file that `-o` means. Every task of an srun or an mpirun is given the same one."""

import os
import re
import socket
import time
from pathlib import Path

from gpumon.draft import explained
from gpumon.errors import InvalidInputError
from gpumon.recording.targets.launchers import claim_of
from gpumon_cli.files import user_path
from gpumon_cli.output import warn


def trace_path(output: str) -> Path:
    """In a folder, which is made if its name ends in a slash, each recorder takes a name of its own."""
    path = user_path(output)
    host = re.sub(r"[^\w-]", "_", socket.gethostname().partition(".")[0]) or "host"
    if not (output.endswith("/") or os.path.isdir(path)):
        _warn_if_shared(path, host)
        return path
    with explained(path, InvalidInputError):
        path.mkdir(parents=True, exist_ok=True)
    # Containers may share a host's name and have the same PIDs.
    return path / f"{host}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}.gpumon"


def _warn_if_shared(path: Path, host: str) -> None:
    claim = claim_of(os.environ)
    if not claim or (claim.world_size or 0) < 2 or host in str(path):
        return
    if not re.search(rf"(?<![0-9])0*{claim.rank}(?![0-9])", str(path)):
        tasks = f"all {claim.world_size} tasks"
        warn(f"if {tasks} write {path}, only one trace is kept: give -o a folder, as in traces/")

"""A cache of compiled fakes, shared by all of pytest's workers and by later runs."""

import fcntl
import hashlib
import os
import tempfile
from pathlib import Path


def compiled_once(name, sources, settings, build):
    """A folder that `build(folder)` fills, once for each state of the sources and settings."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(sources):
        digest.update(path.read_bytes())
    folder = Path(tempfile.gettempdir(), f"gpumon-fake-{name}-{os.getuid()}-{digest.hexdigest()[:16]}")
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = folder.with_suffix(".unfinished")
            unfinished.mkdir(exist_ok=True)
            build(unfinished)
            unfinished.rename(folder)
    return folder

"""Compiles the fake library, once for each state of its sources."""

import importlib.metadata
import subprocess
from pathlib import Path

from tests.fakes.compiling import compiled_once

SOURCES = Path(__file__).parent
FLAGS = ["-shared", "-fPIC", "-O1", "-pthread", "-Wall", "-Wno-deprecated-declarations"]


def header_path():
    return Path(importlib.metadata.distribution("nvidia-nvml-dev").locate_file("nvidia/cu13/include/nvml.h"))


def library_folder(without=()):
    """A folder whose libnvidia-ml.so.1 exports all of the fake's symbols but those named."""
    header = header_path()
    exports = "{ global: nvml*; local: " + "".join(f"{name}; " for name in sorted(without)) + "*; };"

    def build(folder):
        library, script = folder / "libnvidia-ml.so.1", folder / "exports"
        script.write_text(exports)
        options = [*FLAGS, f"-I{header.parent}", f"-Wl,--version-script={script}", "-o", library]
        subprocess.run(["cc", *options, *SOURCES.glob("*.c")], check=True)

    return compiled_once("nvml", [header, *SOURCES.glob("*.[ch]")], [exports, FLAGS], build)

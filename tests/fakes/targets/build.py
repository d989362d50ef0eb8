"""Compiles the agent, the fake CUDA libraries and the program that uses them."""

import fcntl
import runpy
import shutil
import subprocess
from functools import partial
from pathlib import Path

from gpumon.recording.targets import libraries
from tests.fakes.compiling import compiled_once

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
FAKES = HERE.parent / "cupti"


def build_hook():
    return runpy.run_path(str(ROOT / "daemon/agent/hatch_build.py"))


def fresh_agent(path=None, flags=()):
    """The agent of this checkout, rebuilt if any of its sources is newer. A wheel is tested with its own."""
    if path is None and not Path(libraries.__file__).is_relative_to(ROOT / "daemon"):
        return libraries.agent_path()
    hook = build_hook()
    agent = path or hook["AGENT"]
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        newest = max(path.stat().st_mtime for path in hook["SOURCES"].iterdir() if path.is_file())
        if not agent.exists() or agent.stat().st_mtime < newest:
            hook["build_agent"](agent, flags)
    return agent


def sanitized_agent():
    """The agent under the address and undefined-behaviour sanitizers, and what a target needs to load it."""
    (ROOT / "build").mkdir(exist_ok=True)
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    agent = fresh_agent(ROOT / "build/libgpumon-agent-sanitized.so", flags)
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    # The holder shares its parent thread's storage, and so would share the stack that ASan keeps there.
    options = "detect_leaks=0:detect_stack_use_after_return=0:use_sigaltstack=0"
    return agent, {"LD_PRELOAD": runtime, "ASAN_OPTIONS": options}


def build_fakes(folder):
    """Makes `target`, which has CUPTI loaded as PyTorch does, and `bare`, which has not."""
    compiler = ["cc", "-O1", "-w", "-pthread", *build_hook()["include_flags"]()]
    sources = [Path(__file__), *HERE.glob("*.[ch]"), *FAKES.glob("*.[ch]")]
    for path in compiled_once("cuda", sources, compiler, partial(compile_fakes, compiler)).iterdir():
        shutil.copy(path, folder)


def compile_fakes(compiler, folder):
    driver, cupti = folder / "libcuda.so.1", folder / "libcupti.so.13"
    program = [*HERE.glob("*.c"), "-Wl,--no-as-needed,-rpath,$ORIGIN", "-ldl", driver]
    for output, inputs in {
        driver: [FAKES / "driver.c", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-ldl"],
        cupti: [FAKES / "cupti.c", "-shared", "-fPIC", f"-Wl,-soname,{cupti.name}", driver],
        folder / "libtorch_cpu.so": [FAKES / "autograd.c", "-shared", "-fPIC", driver],
        folder / "target": [*program, cupti],
        folder / "bare": program,
    }.items():
        subprocess.run([*compiler, *inputs, "-o", output], check=True)

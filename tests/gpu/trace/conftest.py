import os
import sys
from pathlib import Path

import pytest

from tests.fakes.targets.build import fresh_agent
from tests.fakes.targets.fixtures import Program, recorder  # noqa: F401
from tests.gpu.trace.workloads import build_native, command_for

# Where a CUDA 12 runtime and CUPTI may lie on the path; Triton ships one of the latter.
CUDA_12 = {
    "CUDART_12": ["nvidia/cuda_runtime/lib/libcudart.so.12"],
    "CUPTI_12": ["nvidia/cuda_cupti/lib/libcupti.so.12", "triton/backends/nvidia/lib/cupti/libcupti.so.12"],
}


@pytest.fixture(scope="session")
def native(program, tmp_path_factory):
    binary = tmp_path_factory.mktemp("native") / "native"
    program("nvcc")
    return build_native(binary)


def cuda_12_environment():
    found = {}
    for variable, names in CUDA_12.items():
        paths = [Path(entry, name) for entry in sys.path for name in names]
        found[variable] = next(map(str, filter(Path.exists, paths)), None) or pytest.skip(f"needs {names[0]}")
    return found


@pytest.fixture
def workload(request):
    """Starts a job of jobs.py by its name, or `native COMMAND`."""
    fresh_agent()
    started = []

    def start(name, wait=True, **env):
        native = request.getfixturevalue("native") if name.startswith("native") else None
        env |= cuda_12_environment() if name == "cuda12" else {}
        started.append(job := Program(command_for(name, native), env=os.environ | env))
        if wait:
            job.answer()
        return job

    yield start
    for each in started:
        each.close()

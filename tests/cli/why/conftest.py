import pytest

from tests.fakes.cluster import clock_library, start_cluster  # noqa: F401
from tests.fakes.counters.fixtures import fake_counters, pm_sampling_library  # noqa: F401
from tests.fakes.nvml.driver import FakeDriver
from tests.fakes.nvml.profiles import h100
from tests.fakes.pythons import each_python, job_folder, python_job  # noqa: F401
from tests.fakes.starved import starved_job  # noqa: F401
from tests.fakes.targets.fixtures import cuda_fakes, cuda_process  # noqa: F401
from tests.harness import GPUMON, run_gpumon


@pytest.fixture
def driver(tmp_path):
    return FakeDriver(tmp_path, gpus=[h100(0), h100(1)])


@pytest.fixture
def why(driver):
    """Runs the command for a short window. It leaves the counters alone unless they are asked for."""

    def run(*arguments, seconds=0.8, counters=None, command=GPUMON, **variables):
        env = counters.environment(driver.env) if counters else driver.env
        env = {name: value for name, value in env.items() if name != "SUDO_UID"} | variables
        flags = ["-d", seconds, *(() if counters else ("--no-counters",))]
        return run_gpumon("why", *flags, *arguments, env=env, command=command)

    return run

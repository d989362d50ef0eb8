"""`gpumon why` on jobs as users write them. With WHY_RECORDINGS set, the traces are kept in that folder."""

import json
import os
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.gpu.why import SLOW, SOUND, WaitingJob, assert_named
from tests.harness import GPUMON, eventually

pytestmark = pytest.mark.gpu
CGROUPS = Path("/sys/fs/cgroup")


@pytest.fixture(scope="module")
def waiting(request):
    """All the chosen jobs, so that their imports run side by side."""
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with ExitStack() as cleanup:
        yield {name: cleanup.enter_context(closing(WaitingJob(name))) for name in names}


def is_removed(group):
    with suppress(OSError):  # it stays busy until its last thread has gone
        group.rmdir()
    return not group.exists()


@contextmanager
def quota_of_one_core(job):
    is_v1 = (CGROUPS / "cpu/cpu.cfs_quota_us").exists()
    group = (CGROUPS / "cpu" if is_v1 else CGROUPS) / f"gpumon-test-{job.pid}"
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs the right to make a cgroup")
    try:
        if not (limit := group / ("cpu.cfs_quota_us" if is_v1 else "cpu.max")).exists():
            pytest.skip("needs the cpu controller in a child cgroup")
        limit.write_text("100000")
        for each in (job.pid, *(child.pid for child in psutil.Process(job.pid).children())):
            (group / "cgroup.procs").write_text(str(each))
        yield
    finally:
        job.close()
        eventually(lambda: is_removed(group))


@pytest.mark.parametrize("name", SLOW + SOUND)
def test_the_first_finding_is_the_planted_cause_with_counters_and_without(waiting, tmp_path, name):
    folder = Path(os.environ.get("WHY_RECORDINGS", tmp_path))
    with closing(waiting[name]) as job, ExitStack() as limits:
        job.begin()
        if name == "quota":
            limits.enter_context(quota_of_one_core(job))
        asking = {
            measure: subprocess.Popen(
                [
                    *GPUMON,
                    "why",
                    "-p",
                    str(job.pid),
                    "--json",
                    "-o",
                    folder / f"{name}-{measure}.gpumon",
                    *flags,
                ],
                stdout=subprocess.PIPE,
            )
            for measure, flags in {"counters": [], "nvml": ["--no-counters"]}.items()
        }
        reports = {measure: json.loads(each.communicate()[0]) for measure, each in asking.items()}
    for report in reports.values():
        print(name, report["verdict"], report["warnings"])
    for measure, report in reports.items():
        is_capped = any("power cap" in warning for warning in report["warnings"])
        assert report["devices"][0]["load"]["measured_by"] == ("nvml" if is_capped else measure)
        assert_named(name, report)

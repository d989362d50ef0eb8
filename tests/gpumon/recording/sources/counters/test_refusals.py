"""Why a GPU gives no counters, or gives none to this caller."""

import sys
import time
from pathlib import Path

import pytest

from gpumon.errors import NotPermittedError, UnavailableError
from gpumon.model import Process
from gpumon.recording.options import Caller
from gpumon.recording.sources.counters import refusals, source
from gpumon.recording.sources.counters.process import SamplerProcess
from gpumon.recording.sources.counters.sampler import NO_LIBRARY
from gpumon.recording.sources.counters.source import require_counters_available
from tests.fakes.counters.fixtures import BUSY
from tests.fakes.targets.fixtures import NOBODY, needs_root, until
from tests.gpumon.recording.sources.counters.counted import BUSY_ROW, CountedJob
from tests.harness import is_gone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tracing needs Linux")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cuptiPmSamplingGetCounterAvailability": 35}, ["root", "CAP_PERFMON", "NVreg_", "serve --stacks"]),
        ({"cuptiPmSamplingEnable": 7}, ["busy", "Nsight, DCGM or another gpumon"]),
        ({"cuptiProfilerInitialize": 33}, ["virtual", "hypervisor"]),
        ({"cuptiPmSamplingEnable": 43}, ["MIG", "whole GPU"]),
        ({"capability": 70}, ["older than Turing"]),
        ({"lacking": "sm__cycles"}, ["can't count the activity of a FAKE100", "install"]),
        ({"cuInit": 100}, ["cuInit gave CUDA error 100"]),
        ({"cuptiPmSamplingStart": 999, "cuptiPmSamplingDisable": 1}, ["SamplingStart gave error 999"]),
        ({"cuptiPmSamplingSetConfig": "crash"}, ["sampler died", "`dmesg`"]),
    ],
)
def test_a_failure_is_a_note_with_its_cure(job, counters, settings, words):
    counters.set(**settings)
    note = job.record()
    assert note.startswith("no counters: ") and all(word in note for word in words)
    assert not job.values()


def test_a_gpu_that_another_sampler_holds_is_busy_and_the_others_go_on(job, counters):
    holder = SamplerProcess(counters.library, "GPU-0")
    until(lambda: counters.calls("start"))
    job.node.place(job.process, index=1)
    job.start()
    until(lambda: job.note() and job.values())
    assert "they are busy" in job.finish()
    holder.close()


def test_a_library_that_is_no_cupti_is_named(job, tmp_path):
    assert "is not a file" in job.record(cupti=tmp_path / "missing.so")
    (tmp_path / "empty.so").touch()
    assert "empty.so" in job.record(cupti=tmp_path / "empty.so")


def test_a_drivers_library_that_cannot_be_loaded_is_not_blamed_on_cupti():
    detail = "libcuda.so.1: cannot open shared object file: No such file or directory"
    error = refusals.explain({"call": NO_LIBRARY, "code": 0, "detail": detail})
    assert "NVIDIA_DRIVER_CAPABILITIES" in error.action and "CUPTI" not in str(error)


def test_a_gpu_in_mig_mode_gets_no_sampler(job, counters):
    job.node.place(processes=(Process(job.process.pid, 0, gpu_instance=1),))
    assert "MIG" in job.record() and not counters.calls()


def test_a_process_on_no_gpu_is_told_so(job):
    job.node.place()
    job.start()
    until(lambda: job.session.progress().records > 2)
    assert "on no GPU" in job.finish()


@pytest.mark.parametrize(
    ("version", "installed", "outcome"),
    [
        ("580.65.06", {12, 13}, "13"),
        ("580.65.06", {12}, "12"),
        ("570.10", {12, 13}, "12"),
        ("570.10", {13}, "[trace]"),
        ("580.65.06", set(), "[trace]"),
        ("470.57.02", {12, 13}, "update it"),
    ],
)
def test_cupti_suits_the_driver(driver_folder, monkeypatch, version, installed, outcome):
    monkeypatch.setattr(refusals, "installed_cupti", lambda major: major in installed and Path(str(major)))
    (driver_folder / "version").write_text(
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Sun\n"
    )
    if outcome.isdigit():
        assert refusals.find_cupti() == refusals.find_cupti(None, version) == Path(outcome)
    else:
        with pytest.raises(UnavailableError) as caught:
            require_counters_available()
        assert outcome in caught.value.action


@pytest.mark.parametrize(
    ("admin_only", "capabilities", "device_file", "allowed"),
    [
        (1, 0xA80425FB, False, False),  # root in a container
        (1, 1 << 21, False, True),
        (1, 1 << 38, False, True),
        (0, 0, False, True),
        (1, 0, True, True),
    ],
)
def test_a_sure_lack_of_privilege_starts_no_sampler(
    job, counters, driver_folder, monkeypatch, admin_only, capabilities, device_file, allowed
):
    (driver_folder / "params").write_text(f"ModifyDeviceFiles: 1\nRmProfilingAdminOnly: {admin_only}\n")
    (driver_folder / "status").write_text(f"Name:\tgpumon\nCapEff:\t{capabilities:016x}\n")
    monkeypatch.setattr(refusals, "OWN_STATUS", driver_folder / "status")
    if device_file:
        (driver_folder / "capabilities/profiler-device").mkdir(parents=True)
    if allowed:
        require_counters_available()
    else:
        with pytest.raises(NotPermittedError, match="CAP_PERFMON"):
            require_counters_available()
        assert "CAP_PERFMON" in job.record()
    assert not counters.calls()


@needs_root
class TestForACallerWhoIsNoAdmin:
    CALLER = Caller(NOBODY, NOBODY)

    @pytest.fixture
    def job(self, counters, sleeper, recorder):
        return CountedJob(sleeper(NOBODY), recorder)

    def test_a_gpu_that_is_wholly_theirs_gives_counters(self, job, sleeper):
        job.node.place(job.process, second := sleeper(NOBODY))
        job.node.place(sleeper(), index=1)
        job.start(caller=self.CALLER).wait_for_samples()
        second.kill()
        second.wait()
        assert job.wait_for_samples(f"start_ns > {time.time_ns()}").finish() is None

    def test_an_admin_gets_them_beside_anyone(self, job, sleeper):
        job.node.place(job.process, sleeper(1234))
        assert job.record() is None and job.values()

    @pytest.mark.parametrize(
        "case", ["user", "group", "unresolved", "ended", "reused", "unlisted", "container"]
    )
    def test_beside_anyone_not_known_to_be_them_no_sampler_starts(
        self, job, counters, sleeper, monkeypatch, case
    ):
        other = sleeper(*{"user": (1234,), "reused": (1234,), "group": (NOBODY, 0)}.get(case, (NOBODY,)))
        other.uid = {"unresolved": None, "reused": NOBODY}.get(case, other.uid)
        if case == "ended":
            other.kill()
            other.wait()
        monkeypatch.setattr(refusals, "sees_host_pids", lambda: case != "container")
        job.node.place(job.process, other, absent={"processes": "error"} if case == "unlisted" else {})
        assert "ask an admin" in job.record(caller=self.CALLER)
        assert not counters.calls()

    @pytest.mark.parametrize("case", ["stranger", "stale", "gone"])
    def test_samples_since_the_last_clean_listing_are_never_stored(self, job, counters, sleeper, case):
        job.start(caller=self.CALLER).wait_for_samples()
        job.node.frozen = True
        counters.show(BUSY._replace(sm=13))
        time.sleep(0.4)
        job.node.place(
            job.process, *[sleeper(1234)] * (case == "stranger"), state=case.replace("stranger", "up")
        )
        job.node.gpus, job.node.frozen = [] if case == "gone" else job.node.gpus, False
        until(lambda: is_gone(counters.calls()[0].pid))
        assert "ask an admin" in job.finish()
        assert job.values() == [BUSY_ROW]

    def test_samples_that_no_later_listing_permits_are_dropped(self, job, counters):
        job.node()
        job.node.frozen = True
        job.start(caller=self.CALLER)
        until(lambda: counters.calls("start"))
        time.sleep(0.1)
        assert "--interval" in job.finish() and not job.values()

    def test_listings_that_are_far_apart_permit_nothing(self, job, counters, monkeypatch):
        monkeypatch.setattr(source, "_LONGEST_UNSEEN_NS", 4 * 10**8)
        job.node()
        job.node.frozen = True
        job.start(caller=self.CALLER)
        until(lambda: counters.calls("start"))
        time.sleep(0.5)
        job.node.frozen = False
        until(job.note)
        assert "--interval" in job.finish() and not job.values()

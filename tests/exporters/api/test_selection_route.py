"""What `gpumon why` asks of a daemon besides a trace: a job's processes, overtime and a trace's expiry."""

import os

import pytest

from tests.exporters.api.callers import ALICE, BOB, READ_TOKEN, bearer, needs_root, open_folder, running
from tests.exporters.api.tracing import NO_SUCH_PID, ended, refusal
from tests.fakes.nvml.driver import FakeDriver
from tests.fakes.pythons import job_folder, python_job  # noqa: F401
from tests.fakes.starved import starved_job  # noqa: F401
from tests.harness import eventually, gpumon_after


@pytest.fixture
def driver(tmp_path):
    return FakeDriver(tmp_path)


@needs_root
def test_only_an_admin_or_its_own_user_learns_of_a_process_that_no_gpu_lists(driver, starved_job):  # noqa: F811
    launch = {"WORLD_SIZE": "2", "MASTER_PORT": str(os.getpid())}  # no other test's ranks have it
    listed = starved_job(user=ALICE, env=launch | {"RANK": "0"})
    unlisted = starved_job(user=ALICE, env=launch | {"RANK": "1"}, gpu=None)
    with open_folder() as folder:
        (folder / "read").write_text(READ_TOKEN)
        with running(folder, "--read-token-file", folder / "read", env=driver.env) as daemon:
            eventually(lambda: [each["uid"] for each in daemon.admin.get("/processes").json()] == [ALICE])
            callers = (daemon.admin, *(daemon.user(uid, token=READ_TOKEN) for uid in (ALICE, BOB)))
            both = [listed.pid, unlisted.pid]
            assert [each.post("/selection", json={}).json()["pids"] for each in callers] == [
                both,
                both,
                both[:1],
            ]
            assert (
                daemon.http.post("/api/v1/selection", json={}, headers=bearer(READ_TOKEN)).status_code == 401
            )
            assert refusal(daemon.admin.post("/selection", json={"job": "x"}))[0] == 400
            assert refusal(daemon.admin.post("/selection", json={"job": "7", "uid": 0}))[0] == 422


def test_a_temporary_trace_goes_by_itself_and_overtime_keeps_to_the_limit(driver, spawn):
    brief = gpumon_after("from gpumon.recording.service import tracer\ntracer.TEMPORARY_SECONDS = 0.1")
    body = {"pids": [spawn().pid], "record": ["host"], "duration_seconds": 0.1}

    def begin(daemon, **more):
        return daemon.admin.post("/traces", json=body | more).raise_for_status().json()

    def ids(daemon):
        return [each["id"] for each in daemon.admin.get("/traces").json()]

    with open_folder() as folder:
        with running(folder, "--stacks", env=driver.env) as daemon:
            kept = begin(daemon.ready(), pids=[*body["pids"], NO_SUCH_PID], skip_refused=True)["id"]
            processes = ended(daemon.admin, f"/traces/{kept}")["processes"]
            assert ["had ended" in (each["cut_short"] or "") for each in processes] == [False, True]
            assert begin(daemon, temporary=True, overtime_seconds=1000)["duration_seconds"] == 300
        with running(folder, "--stacks", env=driver.env, command=brief) as daemon:
            assert ids(daemon.ready()) == [kept]
            begin(daemon, temporary=True)
            eventually(lambda: ids(daemon) == [kept])
        assert {path.stem for path in (folder / "state/traces").iterdir()} == {kept}

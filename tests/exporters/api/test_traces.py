import os
import signal
import stat
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.exporters.api.callers import ALICE, BOB, needs_root, running
from tests.exporters.api.tracing import (
    AS_USER,
    KERNEL,
    NO_SUCH_PID,
    USER,
    assert_released,
    begin,
    ended,
    finish,
    refusal,
    tracing_daemon,
)
from tests.fakes.targets.fixtures import Program, query
from tests.harness import GPUMON, eventually, is_gone, run_gpumon

PARTS = ("", "/file", "/summary", "/advice", "/html", "/chrome")


@pytest.fixture(scope="module")
def daemon(cuda_fakes):
    yield from tracing_daemon("--trace-max-concurrent", 2, "--trace-max-size", "1MiB")


@pytest.fixture(scope="module")
def stored(daemon, cuda_fakes):
    """A trace that a user took of their own process, which has ended since."""
    uuid = daemon.snapshot()["gpus"][0]["uuid"].removeprefix("GPU-").replace("-", "")
    ids = {"user": ALICE, "group": ALICE, "extra_groups": []} if AS_USER else {}
    target, user = (
        Program([cuda_fakes / "target", "work 1"], env={"FAKE_GPU_UUID": uuid}, **ids),
        daemon.user(USER),
    )
    try:
        target.answer()
        route = begin(user, target.pid)
        target.do(*["named counted"] * 20)
        assert refusal(user.get(f"{route}/file"))[0] == 409
        path = daemon.folder / "state" / f"{route[1:]}.gpumon"
        eventually(lambda: query(path, "SELECT * FROM readings"))
        trace = finish(user, route)
        assert trace["state"] == "done"
        assert_released(target)
    finally:
        target.close()
    return route, trace


def calls(summary):
    return {row["name"]: row["calls"] for row in summary.json()["kernels"]}


def test_a_users_trace_downloads_whole_and_is_logged_with_who_asked(daemon, stored, tmp_path):
    route, trace = stored
    (process,), user = trace["processes"], daemon.user(USER)
    (tmp_path / "t").write_bytes(user.get(f"{route}/file").raise_for_status().content)
    assert query(tmp_path / "t", "SELECT count(*) FROM kernels") == [(process["records"],)]
    assert trace["size_bytes"] == (tmp_path / "t").stat().st_size
    assert trace in user.get("/traces").json()
    assert (
        f"attaching to process {process['pid']} ('target') for uid {USER} (pid {os.getpid()})" in daemon.log
    )


def test_reports_are_served_and_numpy_never_enters_the_daemon(daemon, stored):
    summary, advice, page, chrome = (daemon.admin.get(stored[0] + p).raise_for_status() for p in PARTS[2:])
    assert calls(summary)["counted"] == 20
    assert {"verdict", "findings"} <= advice.json().keys()
    assert (page.headers["content-type"].split(";")[0], "<script" in page.text) == ("text/html", True)
    assert sum(event.get("name") == "counted" for event in chrome.json()["traceEvents"]) == 20
    assert not [each for each in psutil.Process(daemon.process.pid).memory_maps() if "numpy" in each.path]


def test_the_files_are_for_the_daemon_alone(daemon, stored):
    assert stat.S_IMODE((daemon.folder / "state" / "traces").stat().st_mode) == 0o700


def test_tcp_always_takes_the_admin_token(daemon, stored):
    replies = [daemon.http.get(f"/api/v1{stored[0]}{part}") for part in PARTS]
    replies += [daemon.http.delete(f"/api/v1{stored[0]}"), daemon.http.post(f"/api/v1{stored[0]}/stop")]
    replies += [
        daemon.http.request(method, "/api/v1/traces", json={"pids": [NO_SUCH_PID]})
        for method in ("GET", "POST")
    ]
    assert {reply.status_code for reply in replies} == {401}


@needs_root
@pytest.mark.parametrize(("uid", "gid"), [(BOB, BOB), (BOB, ALICE), (ALICE, BOB)])
def test_to_anybody_else_a_users_trace_does_not_exist(daemon, stored, uid, gid):
    stranger, route = daemon.user(uid, gid), stored[0]
    replies = [
        *(stranger.get(route + p) for p in PARTS),
        stranger.post(f"{route}/stop"),
        stranger.delete(route),
    ]
    assert {reply.status_code for reply in replies} == {404}
    assert stranger.get("/traces").json() == []
    assert daemon.user(0).get(route).json() == stored[1]


@needs_root
@pytest.mark.parametrize(
    ("commands", "ids"),
    [
        ((), {"user": BOB}),
        ((), {"user": ALICE, "group": BOB}),
        ((f"saved-uid {ALICE}",), {"user": 0, "group": ALICE}),
        (("dumpable 0",), {"user": ALICE}),
    ],
    ids=["another user", "another group", "saved id of root", "not dumpable"],
)
def test_a_user_may_not_trace_or_watch_what_is_not_wholly_theirs(daemon, cuda_process, commands, ids):
    target, own, alice = cuda_process(*commands, **ids), cuda_process(user=ALICE), daemon.user(ALICE)
    assert alice.post("/traces", json={"pids": [own.pid, target.pid]}).status_code == 403
    assert alice.post("/watches", json={"pid": target.pid}).status_code == 403
    assert f"trace refused to uid {ALICE}" in daemon.log
    assert f"attaching to process {own.pid} " not in daemon.log
    assert target.state()["attached"] == 0


@needs_root
def test_a_user_reads_an_admins_trace_only_if_it_is_all_of_their_own_processes(daemon, cuda_process):
    own, other, bobs = (cuda_process("work 1", user=user) for user in (ALICE, ALICE, BOB))
    hidden = cuda_process("work 1", "dumpable 0", user=ALICE)
    root, alice = daemon.user(0), daemon.user(ALICE)
    hers, mixed = begin(root, own.pid), begin(daemon.admin, other.pid, bobs.pid)
    assert [alice.get(route).status_code for route in (hers, mixed)] == [200, 404]
    assert (alice.post(f"{hers}/stop").status_code, alice.delete(hers).status_code) == (403, 403)
    assert [finish(root, route)["state"] for route in (hers, mixed)] == ["done", "done"]
    assert "for the admin token from 127.0.0.1" in daemon.log
    refused = "/" + root.post("/traces", json={"pids": [hidden.pid]}).headers["Location"]
    assert (ended(root, refused)["state"], alice.get(refused).status_code) == ("failed", 404)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"cupti": "/tmp/libcupti.so"}, 422, "cupti: Extra inputs"),
        ({"output": "/tmp/x", "command": ["id"]}, 422, "Extra inputs"),
        ({"record": ["everything"]}, 422, "record"),
        ({"pids": []}, 422, "pids"),
        ({"duration_seconds": 301}, 429, "300 s at most"),
        ({"duration_seconds": 200, "delay_seconds": 200}, 429, "300 s at most"),
        ({}, 404, "no process has PID"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(daemon, body, status, words):
    code, detail = refusal(daemon.admin.post("/traces", json={"pids": [NO_SUCH_PID]} | body))
    assert (code, words in detail) == (status, True), detail


def test_the_recorders_refusal_is_the_reply_and_leaves_no_trace(daemon, cuda_process):
    target, before = cuda_process(env={"GPUMON_NO_TRACE": "1"}), daemon.admin.get("/traces").json()
    code, detail = refusal(daemon.admin.post("/traces", json={"pids": [target.pid]}))
    assert (code, "opted out" in detail) == (403, True)
    assert daemon.admin.get("/traces").json() == before


def test_limits_on_traces_at_once_and_a_deleted_one_lets_go(daemon, cuda_process):
    first, second, third = (cuda_process("work 1", **AS_USER) for _ in range(3))
    user = daemon.user(USER)
    routes = [begin(user, first.pid)]
    assert refusal(daemon.admin.post("/traces", json={"pids": [first.pid]}))[0] == 409
    assert refusal(user.post("/traces", json={"pids": [second.pid]}))[0] == 429
    routes.append(begin(daemon.admin, second.pid))
    assert refusal(daemon.admin.post("/traces", json={"pids": [third.pid]}))[0] == 429
    for route in routes:
        assert daemon.admin.delete(route).status_code == 204
        assert daemon.admin.get(route).status_code == 404
        assert not list((daemon.folder / "state").glob(f"{route[1:]}*"))
    assert first.state()["kinds"] == second.state()["kinds"] == 0
    assert daemon.admin.delete(begin(daemon.admin, first.pid)).status_code == 204


def test_a_trace_ends_at_its_size_limit_and_a_reader_who_leaves_ends_its_report(daemon, cuda_process):
    target = cuda_process("work 1", **AS_USER)
    route = begin(daemon.admin, target.pid)

    def filled():
        target.do("launch 2000")
        return daemon.admin.get(route).json()["state"] != "recording"

    eventually(filled)
    trace = ended(daemon.admin, route)
    assert (trace["state"], "limit" in trace["processes"][0]["cut_short"]) == ("done", True)
    assert trace["size_bytes"] <= 2**20

    def reporters():
        with suppress(psutil.NoSuchProcess):
            return sum("chrome" in each.cmdline() for each in psutil.Process(daemon.process.pid).children())

    with daemon.user(USER).stream(
        "GET", f"{route}/chrome", headers={"Accept-Encoding": "identity"}
    ) as unread:
        assert unread.status_code == 200
        eventually(lambda: reporters() == 1)
    eventually(lambda: reporters() == 0)


def test_traces_and_their_owners_survive_a_daemon_that_is_killed(folder, driver, cuda_process):
    target, flags = cuda_process("work 1", **AS_USER), ("--tracing", "--trace-max-total-size", "2MiB")
    with running(folder, *flags, env=driver.env) as first:
        route = begin(first.user(USER), target.pid)
        target.do(*["named counted"] * 7)
        children = psutil.Process(first.process.pid).children()
        first.process.kill()
        eventually(lambda: all(is_gone(each.pid) for each in children))
    assert_released(target)
    with running(folder, *flags, env=driver.env) as second:
        user = second.user(USER)
        trace = user.get(route).json()
        assert (trace["state"], trace["error"]) == ("done", "the daemon died as it recorded")
        summary = user.get(f"{route}/summary")
        assert calls(summary)["counted"] == 7
        assert trace["processes"][0]["records"] == summary.json()["records"]
        assert trace["recorded_seconds"] > 0
        assert "one user's limit of 1 MiB" in refusal(user.post("/traces", json={"pids": [target.pid]}))[1]
        if AS_USER:
            assert second.user(BOB).get(route).status_code == 404
        os.truncate(folder / "state" / f"{route[1:]}.gpumon", 5000)
        assert "cut off" in refusal(user.get(f"{route}/advice"))[1]


def test_yama_leaves_admins_alone_at_2_and_nobody_at_3(folder, driver, cuda_process):
    scope, target = folder / "ptrace_scope", cuda_process("work 1", **AS_USER)
    (folder / "sitecustomize.py").write_text(
        "import pathlib, sys\nif sys.orig_argv[-1].endswith('.recorder'):\n"
        "    from gpumon.recording.targets import preflight\n"
        f"    preflight.YAMA_SCOPE = pathlib.Path({str(scope)!r})"
    )
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with running(folder, "--tracing", env=driver.env | {"PYTHONPATH": search}) as daemon:
        for level, client in (("3", daemon.admin), ("2", daemon.user(USER))):
            scope.write_text(level)
            code, detail = refusal(client.post("/traces", json={"pids": [target.pid]}))
            assert (code, f"ptrace_scope is {level}" in detail) == (403, True)
        assert finish(daemon.admin, begin(daemon.admin, target.pid))["state"] == "done"
        scope.write_text("1")
        begin(daemon.user(USER), target.pid)
    assert_released(target)  # a daemon that is stopped detaches first


def test_the_command_moves_the_trace_here_and_ctrl_c_keeps_it(daemon, cuda_process, tmp_path):
    target, before = cuda_process("work 1"), daemon.admin.get("/traces").json()
    flags = [
        "--url",
        f"unix:{daemon.socket}",
        "-p",
        str(target.pid),
        "-d",
        "200",
        "-o",
        tmp_path / "t.gpumon",
    ]
    with subprocess.Popen([*GPUMON, "trace", *flags], stdout=subprocess.PIPE, text=True) as command:
        eventually(
            lambda: any(
                each["pid"] == target.pid and each["records"]
                for trace in daemon.admin.get("/traces").json()
                for each in trace["processes"]
            )
        )
        command.send_signal(signal.SIGINT)
        assert (KERNEL in command.stdout.read(), command.wait()) == (True, 0)
    assert query(tmp_path / "t.gpumon", "SELECT pid FROM processes") == [(target.pid,)]
    assert daemon.admin.get("/traces").json() == before
    again = run_gpumon("trace", *flags)
    assert (again.returncode, "--force" in again.stderr) == (2, True)


def test_the_command_says_why_it_was_refused_and_leaves_no_file(daemon, tmp_path):
    result = run_gpumon("trace", "--url", daemon.url, "-p", NO_SUCH_PID, cwd=tmp_path)
    assert (result.returncode, "--token-file" in result.stderr, os.listdir(tmp_path)) == (4, True, [])

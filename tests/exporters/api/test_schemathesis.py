"""Seeded requests, right and wrong, to every route. GPUMON_TEST_EXAMPLES asks for a longer run."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.exporters.api.callers import ADMIN_TOKEN, bearer
from tests.exporters.api.tracing import NO_SUCH_PID, begin, finish, tracing_daemon
from tests.fakes.nvml.scenario import FakeProcess
from tests.harness import eventually

if not os.environ.get("CI"):
    pytest.importorskip("schemathesis")

import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
EXAMPLES = int(os.environ.get("GPUMON_TEST_EXAMPLES", 12))
ENDLESS = "/api/v1/stream"


@pytest.fixture
def daemon(cuda_fakes):
    """Not shared, since random requests may leave it without its driver."""
    yield from tracing_daemon()


@pytest.fixture
def operations(daemon):
    schema = schemathesis.openapi.from_dict(daemon.http.get("/openapi.json").json())
    found = [result.ok() for result in schema.get_all_operations()]
    return {operation.label: operation for operation in found if operation.path != ENDLESS}


@pytest.fixture
def check(daemon):
    import requests

    with requests.Session() as session:
        session.trust_env = False

        def call(case):
            headers = bearer(ADMIN_TOKEN)
            return case.call_and_validate(
                base_url=daemon.url, session=session, headers=headers, checks=CHECKS
            )

        yield call


def harmless(value):
    """A made-up PID could be some other test's process, so it becomes one that nothing has."""
    if isinstance(value, list):
        return list(map(harmless, value))
    return NO_SUCH_PID if isinstance(value, int | float) and 0 < value < NO_SUCH_PID else value


def test_replies_about_real_things_fit_the_schema(daemon, operations, check, cuda_process):
    target = cuda_process("work 1")
    with daemon.driver.edit() as scenario:
        scenario.gpus[0].processes.append(FakeProcess(target.pid))
    eventually(lambda: daemon.admin.get("/processes").json())
    trace = finish(daemon.admin, begin(daemon.admin, target.pid))
    started = [
        check(operations[f"POST /api/v1/{what}"].Case(body=body, media_type="application/json"))
        for what, body in (
            ("watches", {"pid": target.pid}),
            ("traces", {"pids": [cuda_process("work 1").pid]}),
        )
    ]
    assert [reply.status_code for reply in started] == [201, 201]
    real = {"id": trace["id"], "pid": target.pid, "gpu": "0"}
    for label, operation in sorted(operations.items(), key=lambda pair: pair[0].startswith("DELETE")):
        named = {name: value for name, value in real.items() if f"{{{name}}}" in label}
        if "/jobs/" in label:
            named = {"id": eventually(lambda: daemon.admin.get("/jobs").json()["jobs"])[0]["id"]}
        if named or label in ("GET /api/v1/traces", "GET /api/v1/watches"):
            assert check(operation.Case(path_parameters=named)).status_code < 300, label


@pytest.mark.slow
def test_no_request_gets_a_5xx_or_a_reply_outside_the_schema(operations, check):
    modes = schemathesis.GenerationMode
    assert {"POST /api/v1/traces", "POST /api/v1/watches", "GET /metrics"} <= operations.keys()
    for operation in operations.values():
        takes_input = any(map(len, (operation.path_parameters, operation.query, operation.body)))
        chosen = (modes.POSITIVE, modes.NEGATIVE) if operation.query or operation.body else (modes.POSITIVE,)

        @seed(1)
        @settings(
            max_examples=EXAMPLES if takes_input else 1,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in chosen))
        def exercise(case):
            if isinstance(case.body, dict):
                case.body = {key: harmless(each) if "pid" in key else each for key, each in case.body.items()}
            check(case)

        exercise()

"""A flag that several commands share means the same in each."""

import pytest

from gpumon_cli.commands import report, trace
from tests.harness import run_gpumon


@pytest.mark.parametrize("flag", ["--token-file", "--ca-file"])
@pytest.mark.parametrize("command", ["", "-L", "dmon", "doctor", "trace -p 4194305"])
def test_a_daemons_flag_is_refused_without_a_daemon(command, flag, driver, tmp_path):
    done = run_gpumon(*command.split(), flag, "secret", env=driver.env, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "gpumon: --token-file and --ca-file go with --url\n")


def test_usage_takes_a_token_for_the_socket_but_no_certificate(tmp_path):
    done = run_gpumon("usage", "--token-file", "secret", "--ca-file", "secret", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "gpumon: --ca-file goes with --url\n")


@pytest.mark.parametrize("typed", ["7,8", "7, 8", "7 8", "7,8,"])
def test_pids_may_have_commas_or_spaces_between(typed):
    assert report.parser().parse_args(["-p", typed]).pid == [7, 8]
    assert trace.parser().parse_args(["-p", typed]).pid == [[7, 8]]

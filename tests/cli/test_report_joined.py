"""`gpumon report` on the traces of several ranks or nodes."""

import json
from dataclasses import replace

import pytest

from gpumon.errors import InvalidInputError, NotFoundError
from gpumon.traces.joining import TraceInput, join
from gpumon_cli.commands import report
from tests.fakes.ranks import SyntheticJob
from tests.gpumon.traces.test_distributed import profile
from tests.harness import contents

JOB = SyntheticJob(ranks=4, hosts=2, fault="loader", culprit=3, seconds=2, kernels=True)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    JOB.write(folder)
    return folder


@pytest.fixture
def run(capsys):
    def output(*arguments):
        assert report.run(report.parser().parse(list(map(str, arguments)))) == 0
        return capsys.readouterr().out

    return output


def test_a_folder_and_its_files_in_any_order_name_the_same_rank(run, folder):
    first, second = sorted(folder.iterdir())
    whole = run(folder, "--json")
    assert whole == run(second, "--json", first)
    document = json.loads(whole)
    assert [(each["rank"], each["host"]) for each in document["ranks"]][-1] == (3, "node001")
    assert (document["findings"][0]["rule"], document["findings"][0]["ranks"]) == ("straggler", [3])


def test_a_stray_files_name_is_shown_as_text(run, folder):
    (folder / "log\x1b[2J.txt").write_text("step 1")
    text = run(folder)
    assert text.startswith("traces:") and "Left out" in text and "\x1b" not in text


def test_a_page_in_the_folder_is_written_again_and_is_no_input(run, folder):
    for _ in range(2):
        assert json.loads(run(folder, "--html", folder / "job.html", "--json"))["warnings"] == []


def test_no_output_replaces_a_trace_in_the_folder(run, tmp_path):
    for rank in range(2):
        profile(tmp_path / f"rank{rank}.json", rank)
    before = contents(tmp_path)
    for flag in "--html", "--chrome":
        with pytest.raises(InvalidInputError, match="holds a trace"):
            run(tmp_path, flag, tmp_path / "rank1.json")
    assert contents(tmp_path) == before


def test_hosts_that_the_files_do_not_name_go_unmentioned(run, tmp_path):
    for rank in range(2):
        profile(tmp_path / f"rank{rank}.json", rank)
    text = run(tmp_path, "--html", tmp_path / "page.html", "--chrome", tmp_path / "export.json")
    assert (
        "on None" not in text + (tmp_path / "page.html").read_text() + (tmp_path / "export.json").read_text()
    )


def test_folders_are_compared_and_a_rank_is_chosen_in_both(run, folder, tmp_path):
    (mended := tmp_path / "mended").mkdir()
    replace(JOB, fault=None).write(mended)
    document = json.loads(run(mended, "--compare", folder, "--rank", "3", "--json"))
    assert [(each["rank"], each["host"]) for each in document["processes"]] == [(3, "node001")]
    comparison = document["comparison"]
    assert (comparison["outcome"], comparison["baseline_name"]) == ("faster", "traces")
    with pytest.raises(NotFoundError, match="no rank 9; it has 0, 1, 2, 3"):
        run(folder, "--rank", "9")


def test_the_saved_file_gives_the_very_answer_of_its_parts(run, folder, tmp_path):
    join(map(TraceInput, sorted(folder.iterdir()))).save(tmp_path / "all.gpumon")
    assert run(tmp_path / "all.gpumon", "--json") == run(folder, "--json")

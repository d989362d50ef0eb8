"""`srun gpumon why -o FOLDER/`: a recorder for each task, and no daemon."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpumon.errors import InvalidInputError
from gpumon_cli.trace.naming import trace_path
from tests.fakes.starved import document_of, needs_memory_access
from tests.harness import run_gpumon

NO_SUCH_PID = 2**22 + 1


@needs_memory_access
def test_tasks_with_one_output_leave_files_that_join_to_the_whole_job(why, starved_job, tmp_path):
    step = {"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    pids = [starved_job(gpu=rank, env=step | {"SLURM_PROCID": str(rank)}).pid for rank in range(2)]
    folder = tmp_path / "new" / "traces"

    def task(asked):
        return why("-p", *asked, "-o", f"{folder}/", seconds=1)

    with ThreadPoolExecutor() as tasks:
        ended = list(tasks.map(task, [pids, [pids[1], NO_SUCH_PID]]))
    assert [each.returncode for each in ended] == [0, 0], ended
    assert len(list(folder.iterdir())) == 2
    # On a loaded machine the two may share no moment, and then only the later one counts.
    for path in folder.iterdir():
        processes = document_of(run_gpumon("report", path, "--json"))["processes"]
        assert {(each["pid"], each["rank"], each["job"]) for each in processes} in (
            {(pids[0], 0, "81.0"), (pids[1], 1, "81.0")},
            {(pids[1], 1, "81.0"), (NO_SUCH_PID, None, None)},
        )
    joined = [each["pid"] for each in document_of(run_gpumon("report", folder, "--json"))["processes"]]
    assert joined.count(pids[1]) == 1


@needs_memory_access
def test_a_failed_gpu_is_named_without_a_daemon(why, starved_job, driver):
    job = starved_job(gpu=1)
    with driver.edit() as scenario:
        scenario.gpus[1].values["field:230"] = 1
    warnings = document_of(why("-p", job.pid, "--json"))["warnings"]
    assert any("has failed. The driver asks for a GPU reset" in each for each in warnings), warnings


@pytest.mark.parametrize(("name", "warns"), [("run.gpumon", True), ("run-07.gpumon", False), ("all/", False)])
def test_one_of_many_tasks_is_told_if_its_file_may_be_everyones(name, warns, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.gethostname", lambda: "node/x.example")
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setenv("WORLD_SIZE", "8")
    path = trace_path(name)
    assert ("give -o a folder" in capsys.readouterr().err) == warns
    assert str(path).startswith("all/node_x-" if name == "all/" else name)


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidInputError, match="can't write"):
        trace_path(f"{tmp_path}/file/")

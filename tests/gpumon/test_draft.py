import os
import subprocess
import sys
import tempfile

import pytest

from gpumon.draft import Draft, write_whole
from gpumon.errors import InvalidInputError, UnavailableError
from tests.exporters.api.callers import ALICE, needs_root, open_folder
from tests.harness import contents, fill_disk


def write(path, data=b"new", **options):
    with write_whole(path, **options) as file:
        file.write(data)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failure_of_the_work_passes_through_and_changes_nothing(old, failure):
    with pytest.raises(failure), write_whole(old, replace=True) as file:
        file.write(bytes(100_000))
        assert old.read_bytes() == b"old"
        raise failure
    assert contents(old.parent) == {"file": b"old"}


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(InvalidInputError, match="meanwhile"), write_whole(tmp_path / "file"):
        (tmp_path / "file").write_bytes(b"theirs")
    assert contents(tmp_path) == {"file": b"theirs"}


def test_a_live_draft_that_fails_does_not_remove_its_successor(tmp_path):
    draft = Draft(tmp_path / "file", live=True)
    write(tmp_path / "file", replace=True)
    draft.discard()
    assert contents(tmp_path) == {"file": b"new"}


def test_a_replaced_file_keeps_its_mode_and_links_and_loses_its_companions(old):
    old.chmod(0o640)
    (link := old.with_name("link")).symlink_to(old.name)
    old.with_name("file-wal").write_bytes(b"stale")
    with Draft(link, replace=True, companions=["-wal"]) as draft:
        assert draft.written.stat().st_mode & 0o077 == 0
        draft.written.write_bytes(b"new")
    assert (link.is_symlink(), old.stat().st_mode & 0o777) == (True, 0o640)
    assert contents(old.parent) == {"file": b"new", "link": b"new"}


def test_the_longest_name_can_be_written(tmp_path):
    write(tmp_path / ("🙂" * 63))
    assert contents(tmp_path) == {"🙂" * 63: b"new"}


@needs_root
def test_a_users_file_stays_theirs_and_is_written_only_as_its_mode_allows(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")  # root's TMPDIR may be closed to her
    with open_folder() as folder:
        for name, mode in (("open", 0o644), ("protected", 0o444)):
            write(folder / name, b"older")
            os.chown(folder / name, ALICE, ALICE)
            (folder / name).chmod(mode)
            write(folder / name, b"older", replace=True)
            assert (folder / name).stat().st_uid == ALICE
        os.setresuid(ALICE, ALICE, 0)
        try:
            write(folder / "open", replace=True)  # although the folder is closed to her
            with pytest.raises(InvalidInputError, match="protected: Permission denied"):
                write(folder / "protected", replace=True)
        finally:
            os.setresuid(0, 0, 0)
        assert contents(folder) == {"open": b"new", "protected": b"older"}


def test_a_file_mounted_into_a_container_is_written_whole_or_not_at_all(old, small_disk):
    write(small_disk / "file", b"old")
    subprocess.run(["mount", "--bind", small_disk / "file", old], check=True)
    try:
        write(old, b"longer", replace=True)
        fill_disk(small_disk)
        with pytest.raises(UnavailableError, match="the disk is full"):
            write(old, bytes(10_000), replace=True)
        assert (old.read_bytes(), sorted(os.listdir(old.parent))) == (b"longer", ["disk", "file"])
    finally:
        subprocess.run(["umount", old], check=True)


INTERRUPTED_AT_EACH_LINE = """
import itertools, sys
from pathlib import Path
from gpumon import draft

def interrupt(frame, event, _):
    if frame.f_code.co_filename == draft.__file__ and event == "line" and next(lines) == line:
        raise KeyboardInterrupt
    return interrupt

path = Path(sys.argv[1])
for line in itertools.count():
    lines = itertools.count()
    sys.settrace(interrupt)
    try:
        with draft.write_whole(path, replace=True) as file:
            file.write(b"new")
        break
    except KeyboardInterrupt:
        assert path.read_bytes() in (b"old", b"new")
print(line)
"""


def test_no_draft_outlasts_a_program_whichever_line_it_is_interrupted_at(old):
    lines = subprocess.check_output([sys.executable, "-c", INTERRUPTED_AT_EACH_LINE, old])
    assert int(lines) > 30
    assert contents(old.parent) == {"file": b"new"}

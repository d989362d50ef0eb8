"""The one way to write a file: it appears whole or not at all, and a failure names its cause."""

import errno
import glob
import io
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

from gpumon.errors import GpumonError, InvalidInputError, UnavailableError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

DISK_FULL = "the disk is full"
_OUT_OF_ROOM = {errno.ENOSPC: DISK_FULL, errno.EDQUOT: "your disk quota is full"}
# A name that is a mount point, or whose folder is closed to us, can't be given to another file.
_NAME_IS_FIXED = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM)


class Draft:
    """An empty file at `written`, which is a hidden name beside the path until it is kept.

    As a context manager, it is kept unless there is an exception. A `live` draft takes a free path at once,
    so that it can be read as it grows and after a crash. `companions` are the suffixes of files, such as
    SQLite's journals, that are removed with the file that they belong to.
    """

    def __init__(
        self,
        path: Path,
        *,
        replace: bool = False,
        live: bool = False,
        private: bool = False,
        companions: Sequence[str] = (),
    ) -> None:
        self.path, self._replace, self._companions = path, replace, companions
        self._target = Path(os.path.realpath(path))  # a symbolic link stays one
        with explained(path, InvalidInputError):
            old = self._old_file()
            self.in_place = live and not os.path.lexists(path)
            closed = old and not os.access(self._target.parent, os.W_OK)
            folder = Path(tempfile.gettempdir()) if closed else self._target.parent
            hidden = folder / f"{_hidden_prefix(self._target)}{os.urandom(6).hex()}.draft"
            self.written = self._target if self.in_place else hidden
            # Ctrl-C can come before the caller's `with` has begun, or while that is ending.
            weakref.finalize(self, _remove_quietly, hidden)
            self.written.touch(0o600 if private or old else 0o666, exist_ok=False)
            self._identity = self.written.stat()
        self._inherited = None if private else old
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.discard()
        else:
            self.keep()

    def open(self) -> BinaryIO:
        return open_in_place(self.written, self.path)

    def keep(self) -> None:
        if self.in_place or self._ended:
            return
        try:
            with explained(self.path):
                self._sync()
                self._take_name()
        finally:
            self.discard()

    def discard(self) -> None:
        self._ended = True
        with suppress(FileNotFoundError):
            # Somebody may have forced a file of their own over a live one.
            if not self.in_place or os.path.samestat(self._identity, self.written.stat()):
                self._remove_companions(self.written)
                self.written.unlink()

    def _old_file(self) -> os.stat_result | None:
        old = None
        with suppress(FileNotFoundError):
            old = self.path.stat()
        if old and not stat.S_ISREG(old.st_mode):
            raise InvalidInputError(f"{self.path} is not a regular file", "name one")
        if os.path.lexists(self.path) and not self._replace:
            raise InvalidInputError(f"{self.path} exists", "choose another name, or add --force")
        if old:
            os.close(os.open(self.path, os.O_WRONLY))  # a rename would ignore that it is write-protected
        return old

    def _sync(self) -> None:
        """Some file systems report a full disk only now, and a crash must not leave the name on nothing."""
        with self.written.open("r+b") as file:
            os.fsync(file.fileno())
            if (old := self._inherited) and os.name == "posix":
                mode = stat.S_IMODE(old.st_mode) & 0o777
                with suppress(OSError):  # only root may give a file away
                    os.fchown(file.fileno(), old.st_uid, -1)
                try:
                    os.fchown(file.fileno(), -1, old.st_gid)
                except OSError:  # so it has another group, which must gain nothing
                    mode &= ~0o070
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), mode)

    def _take_name(self) -> None:
        if not self._replace:
            try:
                self._target.touch(exist_ok=False)  # unlike a hard link, this works on every file system
            except FileExistsError:
                raise InvalidInputError(
                    f"{self.path} has appeared meanwhile", "choose another name"
                ) from None
        self._remove_companions(self._target)
        if self._inherited and os.name == "nt":  # a new file would have its folder's access list
            self._overwrite()
            return
        try:
            self.written.replace(self._target)
        except OSError as error:
            if error.errno not in _NAME_IS_FIXED:
                raise
            self._overwrite()

    def _overwrite(self) -> None:
        """What lies past the old file's end goes first, so that a full disk leaves that file as it was."""
        with self.written.open("rb") as new:
            size = self._target.stat().st_size
            try:
                with self._target.open("ab") as old:
                    new.seek(size)
                    shutil.copyfileobj(new, old)
            except BaseException:
                os.truncate(self._target, size)
                raise
            with self._target.open("r+b") as old:
                new.seek(0)
                shutil.copyfileobj(new, old)
                old.truncate()

    def _remove_companions(self, path: Path) -> None:
        for suffix in self._companions:
            Path(f"{path}{suffix}").unlink(missing_ok=True)


@contextmanager
def write_whole(path: Path, *, replace: bool = False, private: bool = False) -> Iterator[BinaryIO]:
    with Draft(path, replace=replace, private=private) as draft, draft.open() as file:
        yield file


def remove_abandoned_drafts(path: Path) -> None:
    """Removes what killed writers left. Only for a caller that knows itself to be the path's sole writer."""
    for draft in path.parent.glob(f"{glob.escape(_hidden_prefix(path))}*.draft*"):
        draft.unlink(missing_ok=True)


def _remove_quietly(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _hidden_prefix(path: Path) -> str:
    return f".{path.name[:48]}."


def open_in_place(path: Path, name: Path | None = None) -> BinaryIO:
    """For what is read as it grows, such as a log or a pipe. A failure is reported under `name`."""
    return io.BufferedWriter(_ExplainingFile(path, name or path))


@contextmanager
def explained(path: Path, kind: type[GpumonError] = UnavailableError) -> Iterator[None]:
    """Turns a failure to write `path` into a message. A reader that has left is no failure."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno in _OUT_OF_ROOM:
            raise UnavailableError(f"can't write {path}: {_OUT_OF_ROOM[error.errno]}") from None
        raise kind(f"can't write {path}: {error.strerror or error}") from None


class _ExplainingFile(io.FileIO):
    """It explains its own errors, so that those of whatever feeds it are not blamed on it."""

    def __init__(self, path: Path, name: Path) -> None:
        self._shown = name
        with explained(name, InvalidInputError):
            super().__init__(path, "w")

    def write(self, data: "ReadableBuffer", /) -> int:
        with explained(self._shown):
            return super().write(data)

    def close(self) -> None:
        with explained(self._shown):
            super().close()

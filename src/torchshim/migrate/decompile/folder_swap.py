"""Replaces the model in a folder in one step, so that a kill leaves the old one or the new one.

A run writes into a hidden stage, which it holds locked. A new folder is then renamed into place. In
an existing folder, each of the model's entries first becomes a symbolic link through the stage's
`current`, which points to the old entries. One rename points `current` to the new ones. Last, each
link is replaced by its target. Readers see no change from that step, so it is also the cleanup
after a failure, and the next run repeats it after a kill.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_ENTRIES = ("model.py", "weights.pt", "extra")
_STAGE = ".torchshim-stage.tmp"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# The errors that FAT, NFS and some FUSE mounts give for unsupported links, locks or renames.
_UNSUPPORTED = {errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EXDEV}


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two entries in one step, if the file system can. `rename` cannot replace a folder."""
    paths = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second)
    return bool(ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _link_target(name: str) -> Path:
    return Path(_STAGE, "current", name)


def _is_our_link(entry: Path) -> bool:
    return entry.is_symlink() and entry.readlink() == _link_target(entry.name)


def _replace_by_link(entry: Path, stage: Path) -> None:
    """Moves an entry into `old` and leaves a link, so that its name keeps giving its content."""
    kept, link, target = stage / "old" / entry.name, stage / "link", _link_target(entry.name)
    if _is_folder(entry):
        kept.symlink_to(target)
        if not _exchange(kept, entry):
            kept.rename(link)
            entry.rename(kept)
            link.rename(entry)
        return
    if entry.is_symlink():
        kept.symlink_to(entry.resolve())
    elif entry.exists():
        os.link(entry, kept)
    link.symlink_to(target)
    link.replace(entry)


def _resolve_links(stage: Path) -> None:
    """Replaces each of our links beside the stage by what it leads to."""
    for name in reversed(_ENTRIES):
        entry, content = stage.parent / name, stage / "current" / name
        if not _is_our_link(entry):
            if _is_folder(content) and not os.path.lexists(entry):  # killed between two renames
                content.rename(entry)
        elif not os.path.lexists(content):
            entry.unlink()
        elif not _is_folder(content):
            content.replace(entry)
        elif not _exchange(content, entry):
            entry.unlink()
            content.rename(entry)


def _rename_one_by_one(out: Path, stage: Path) -> None:
    """The fallback for file systems without links.

    `model.py` is removed first and added last, so it never stands beside another model's weights.
    """
    moves = [(out / name, stage / f"old-{name}") for name in _ENTRIES]
    moves += [(stage / "new" / name, out / name) for name in reversed(_ENTRIES)]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            if os.path.lexists(source):
                source.rename(target)
                undo.callback(target.rename, source)
        undo.pop_all()


def _outdate_bytecode(old: Path, new: Path) -> None:
    """Python reuses cached bytecode if the source has the same size and mtime, to the second."""
    for cached in old.parent.glob("__pycache__/model.*.pyc"):
        cached.unlink(missing_ok=True)
    # The cache may also be elsewhere, or be written again before the switch.
    if old.exists() and int(new.stat().st_mtime) <= (written := int(old.stat().st_mtime)):
        os.utime(new, (written + 1, written + 1))


def _switch(out: Path, stage: Path) -> None:
    _outdate_bytecode(out / "model.py", stage / "new" / "model.py")
    (stage / "old").mkdir()
    try:
        (stage / "current").symlink_to("old")
        for name in _ENTRIES:
            if os.path.lexists(out / name) or (stage / "new" / name).exists():
                _replace_by_link(out / name, stage)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        _resolve_links(stage)
        _rename_one_by_one(out, stage)
    else:
        (stage / "link").symlink_to("new")
        (stage / "link").replace(stage / "current")


def _clear(stage: Path) -> None:
    if stage.name == _STAGE:
        _resolve_links(stage)
    # Remove `current` first, so that a later run cannot restore half-deleted files from it.
    (stage / "current").unlink(missing_ok=True)
    for path in stage.iterdir():
        if _is_folder(path):
            shutil.rmtree(path)
        elif path.name != "lock":
            path.unlink()


def _lock(stage: Path, wait: bool) -> int:
    """Locks the stage, and returns the lock file's descriptor.

    A run that ends deletes the stage and its lock file, so this retries if they vanish.
    """
    while True:
        stage.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            stage.mkdir()
        if stage.is_symlink():  # clearing it would delete files elsewhere
            raise NotADirectoryError(errno.ENOTDIR, f"{stage.name} is a link: delete it")
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
            descriptor = os.open(stage / "lock", os.O_RDWR | os.O_CREAT, 0o666)
            undo.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise FileExistsError(errno.EEXIST, "another run is writing it") from None
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
            if os.path.samestat(os.fstat(descriptor), os.stat(stage / "lock")):
                undo.pop_all()
                return descriptor


@contextlib.contextmanager
def _claimed(stage: Path, out: Path, wait: bool) -> Iterator[None]:
    """Holds an empty stage, and removes it afterwards. Errors name `out` instead of the stage."""
    missing = [parent for parent in stage.parents if not parent.exists()]
    try:
        descriptor = _lock(stage, wait)
        try:
            try:
                _clear(stage)
                yield
            finally:
                _clear(stage)
                (stage / "lock").unlink()
        finally:
            os.close(descriptor)
            with contextlib.suppress(OSError):  # keep any folder that is no longer empty
                for folder in (stage, *missing):
                    folder.rmdir()
    except OSError as error:
        if error.errno is not None and stage.name in str(error.filename or stage):
            error.filename = str(out)
            del error.filename2
        raise


def _stage_beside(out: Path) -> Path:
    return out.parent / f".torchshim-{hashlib.sha256(os.fsencode(out.name)).hexdigest()[:12]}.tmp"


def _require_empty(out: Path) -> None:
    if not all(path.match(".torchshim-*.tmp") for path in out.iterdir()):
        advice = "it exists already: pass --force, or overwrite=True, to replace the model in it"
        raise FileExistsError(errno.EEXIST, advice, str(out))


def require_free(out: Path, overwrite: bool, archive: object) -> None:
    """Fails early where `replacing_model` would fail, and tidies up after a run that was killed."""
    if not os.path.lexists(out):
        return
    if isinstance(archive, (str, os.PathLike)):
        source, folder = Path(archive).resolve(), out.resolve()
        if any(source.is_relative_to(folder / name) for name in _ENTRIES):
            raise ValueError(f"writing {out} would replace the archive: name another folder")
    if not out.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "it exists, and is not a folder", str(out))
    for stage in (_stage_beside(out), out / _STAGE):
        if stage.exists():
            with _claimed(stage, out, wait=overwrite):
                pass
    if not overwrite:
        _require_empty(out)


@contextlib.contextmanager
def replacing_model(out: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder whose entries become those of `out` if the block ends without an exception.

    While another run writes `out`, this waits with `overwrite`, and otherwise fails.
    """
    if not out.exists():
        with _claimed(stage := _stage_beside(out), out, wait=overwrite):
            if not out.exists():
                (stage / "new").mkdir()
                yield stage / "new"
                (stage / "new").rename(out)
                return
    # An existing folder may be a mount point, which a rename cannot cross, so stage inside it.
    with _claimed(stage := out / _STAGE, out, wait=overwrite):
        if not overwrite:
            _require_empty(out)
        (stage / "new").mkdir()
        yield stage / "new"
        _switch(out, stage)

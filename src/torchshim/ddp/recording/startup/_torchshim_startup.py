"""Waits for a process to build a DDP model, and tells its recorders how the process ends.

Every Python process under a launcher runs this, so it imports neither torch nor torchshim itself.
"""

from __future__ import annotations

import _thread
import atexit
import builtins
import functools
import importlib
import os
import sys
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

SETTINGS = "TORCHSHIM_RECORD"
"""The variable that holds the launching process's id, `every`, `hang_after` and the folder."""

UNSEEN_STATUS = "torchshim: unseen"
"""Stands for the code of a `raise SystemExit`, which Python shows to no hook."""

_AUTOMATIC = "torchshim.ddp.recording.automatic"
_exits = [SystemExit(UNSEEN_STATUS)]  # the latest
_outermost_frames: list[FrameType] = []  # of the main thread


class _AfterImport:
    """A finder that changes a module as soon as another finder's loader has run it."""

    def __init__(self, changes: dict[str, Callable[[Any], None]]) -> None:
        self.torchshim_changes = changes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.torchshim_changes:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    self.torchshim_changes[name](module)

            spec.loader.exec_module = execute_and_change
        return spec


def _automatic() -> Any:
    try:
        return importlib.import_module(_AUTOMATIC)
    except ImportError as error:
        print(f"torchshim: {sys.executable} is not recorded: {error}", file=sys.stderr)
        return None


def _after_construction(cls: Any, action: Callable[[Any, Any], None]) -> None:
    construct = cls.__init__

    @functools.wraps(construct)
    def construct_and_act(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if automatic := _automatic():
            action(automatic, self)

    cls.__init__ = construct_and_act


def finish(error: BaseException | None = None) -> None:
    # torch.multiprocessing turns a child's exception into sys.exit(1).
    if isinstance(error, SystemExit) and error.code and error.__context__:
        error = error.__context__
    if _AUTOMATIC in sys.modules:
        sys.modules[_AUTOMATIC].finish(error)


def _finish_with_child(module: Any) -> None:
    """A child of multiprocessing keeps its exception to itself, and may skip exit handlers."""
    bootstrap = module.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_and_finish(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = self.run

        def run_and_finish() -> None:
            try:
                run()
            except BaseException as error:
                finish(error)
                raise
            finish()

        self.run = run_and_finish
        return bootstrap(self, *args, **kwargs)

    module.BaseProcess._bootstrap = bootstrap_and_finish


def _watch_the_exits() -> None:
    """Only a process with a model is changed so. Exit handlers are not told why Python ends."""
    import threading
    import traceback

    show_exception, exit_now = sys.excepthook, os._exit
    if main := sys._current_frames().get(threading.main_thread().ident or 0):
        *_, (outermost, _) = traceback.walk_stack(main)
        _outermost_frames.append(outermost)

    def excepthook(kind: Any, error: BaseException, frames: Any) -> None:
        if error is getattr(sys, "last_value", None):  # not just shown by the program
            finish(error)
        show_exception(kind, error, frames)

    @functools.wraps(exit_now)
    def finish_and_exit(status: int) -> None:
        try:
            if not status:  # a failure may be a watchdog's, in a process that holds our locks
                finish()
        finally:
            exit_now(status)

    sys.excepthook = excepthook
    finish_and_exit.__module__ = "os"  # where pickle will look for it
    os._exit = finish_and_exit  # type: ignore[assignment]


def _noting_the_status(exit_python: Any) -> Any:
    main_thread = _thread.get_ident()

    @functools.wraps(exit_python)
    def exit_noted(*args: Any, **kwargs: Any) -> None:
        try:
            exit_python(*args, **kwargs)
        except SystemExit as error:
            if _thread.get_ident() == main_thread:
                _exits[:] = [error]
            raise

    return exit_noted


def _uncaught_error() -> BaseException | None:
    if isinstance(shown := getattr(sys, "last_value", None), BaseException):
        return shown
    for frame in _outermost_frames:
        from dis import opname

        # A program that has caught its own SystemExit ends by returning.
        if not opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return _exits[0]
    return None


def _sizes(folder: str) -> dict[str, int]:
    try:
        return {f.name: f.stat().st_size for f in os.scandir(folder) if f.name.endswith(".jsonl")}
    except OSError:
        return {}


def install() -> None:
    if SETTINGS not in os.environ:
        return
    launcher, every, hang_after, folder = os.environ[SETTINGS].split(":", 3)
    watch_the_exits = functools.cache(_watch_the_exits)

    def record(automatic: Any, model: Any) -> None:
        watch_the_exits()
        automatic.record(model, folder, int(every) if every else None, float(hang_after))

    def pass_over_fsdp(automatic: Any, model: Any) -> None:
        automatic.pass_over("FSDP", folder)

    def after(class_name: str, action: Callable[[Any, Any], None]) -> Callable[[Any], None]:
        return lambda module: _after_construction(getattr(module, class_name), action)

    changes = {
        "torch.nn.parallel.distributed": after("DistributedDataParallel", record),
        "torch.distributed.fsdp._fully_shard._fsdp_state": after("FSDPState", pass_over_fsdp),
        "torch.distributed.fsdp.fully_sharded_data_parallel": after(
            "FullyShardedDataParallel", pass_over_fsdp
        ),
        "multiprocessing.process": _finish_with_child,
    }
    for name in changes.keys() & sys.modules.keys():
        changes[name](sys.modules[name])
    # This cannot wait for a model: `sys.exit(main())` looks the function up first.
    sys.exit = _noting_the_status(sys.exit)
    if quitter := getattr(builtins, "exit", None):
        type(quitter).__call__ = _noting_the_status(type(quitter).__call__)
    sys.meta_path.insert(0, _AfterImport(changes))
    before = _sizes(folder) if int(launcher) == os.getpid() else None

    @atexit.register
    def finish_at_exit() -> None:
        finish(_uncaught_error())
        if int(launcher) == os.getpid() and before == _sizes(folder):
            message = "nothing was recorded: the command built no DDP model on this machine"
            print(f"torchshim: {message}", file=sys.stderr)


def is_installed() -> bool:
    """This module has two names, one for `sitecustomize` and one in the package."""
    return any(hasattr(finder, "torchshim_changes") for finder in sys.meta_path)

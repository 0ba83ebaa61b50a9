"""Waits for a process to build a DDP model, and tells its recorders how the process ends.

Every Python process under a launcher runs this, so it imports neither torch nor torchshim itself.
"""

from __future__ import annotations

import atexit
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

_AUTOMATIC = "torchshim.ddp.recording.automatic"
_exits: list[tuple[SystemExit, FrameType]] = []  # the latest, with the outermost frame under it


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

    show_exception, exit_python, exit_now = sys.excepthook, sys.exit, os._exit

    def excepthook(kind: Any, error: BaseException, frames: Any) -> None:
        if error is getattr(sys, "last_value", None):  # not just shown by the program
            finish(error)
        show_exception(kind, error, frames)

    @functools.wraps(exit_python)
    def exit_noted(*status: Any) -> None:
        try:
            exit_python(*status)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                *_, (outermost, _) = traceback.walk_stack(sys._getframe())
                _exits[:] = [(error, outermost)]
            raise

    @functools.wraps(exit_now)
    def finish_and_exit(status: int) -> None:
        try:
            if not status:  # a failure may be a watchdog's, in a process that holds our locks
                finish()
        finally:
            exit_now(status)

    sys.excepthook = excepthook
    sys.exit, os._exit = exit_noted, finish_and_exit  # type: ignore[assignment]


def _uncaught_error() -> BaseException | None:
    if isinstance(shown := getattr(sys, "last_value", None), BaseException):
        return shown
    for error, frame in _exits:
        from dis import opname

        # A program that has caught its own SystemExit ends by returning.
        if not opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return error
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

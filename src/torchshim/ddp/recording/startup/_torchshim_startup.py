"""Starts a process's recorder when it imports torch, and tells the recorder how it ends.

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
"""The variable that holds the fields of `Settings`, joined by colons."""

UNSEEN_STATUS = "torchshim: unseen"
"""Stands for the code of a `raise SystemExit`, which Python shows to no hook."""

_AUTOMATIC = "torchshim.ddp.recording.process_recorder"
_exits = [SystemExit(UNSEEN_STATUS)]  # the latest
_outermost_frames: list[FrameType] = []  # of the main thread


class Settings:
    def __init__(self, text: str) -> None:
        launcher, self.launch, every, hang_after, self.folder = text.split(":", 4)
        self.launcher = int(launcher)  # the id of the process that ran `torchshim record`
        self.every, self.hang_after = int(every) if every else None, float(hang_after)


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


@functools.cache
def _automatic() -> Any:
    try:
        automatic = importlib.import_module(_AUTOMATIC)
    except Exception as error:
        print(f"torchshim: {sys.executable} is not recorded: {error}", file=sys.stderr)
        return None
    _watch_the_exits()
    return automatic


def _after_call(owner: Any, name: str, action: Callable[[Any], None]) -> None:
    """`action` gets the method's `self`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def call_and_act(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        action(self)

    setattr(owner, name, call_and_act)


def _watch_joining(recorder: Callable[[], Any]) -> None:
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    initialize = c10d.init_process_group

    @functools.wraps(initialize)
    def initialize_watched(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("world_size", "rank"), args[3:], strict=False)) | kwargs
        own = recorder()
        end_joining = own and own.begin_joining(given.get("rank"), given.get("world_size"))
        try:
            return initialize(*args, **kwargs)
        finally:
            if end_joining:
                end_joining()

    for name in ("", ".distributed_c10d", ".device_mesh"):
        module: Any = sys.modules.get(f"torch.distributed{name}")
        if getattr(module, "init_process_group", None) is initialize:
            module.init_process_group = initialize_watched


def _replicated_module() -> Any:
    """The user's module, if it is `replicate` that builds a DDP model for its parameters."""
    frame = sys._getframe(3)
    is_replicate = frame.f_globals.get("__name__") == "torch.distributed._composable.replicate"
    return frame.f_locals.get("module") if is_replicate else None


def _start_with_torch(settings: Settings, torch: Any) -> None:
    def recorder() -> Any:
        return (automatic := _automatic()) and automatic.start(settings)

    def record_ddp(model: Any) -> None:
        if own := recorder():
            own.record_ddp(model, _replicated_module())

    def expect_optimizer(optimizer: Any) -> None:
        if own := recorder():
            own.expect_optimizer()

    if recorder():
        _watch_joining(recorder)
        _after_call(torch.nn.parallel.DistributedDataParallel, "__init__", record_ddp)
        _after_call(torch.optim.Optimizer, "__init__", expect_optimizer)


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
    """Patches the ways to exit, since exit handlers are not told why Python ends.

    It is called only in a process that has imported torch.
    """
    import threading
    import traceback

    from torchshim.ddp.recording.stacks import frame_of

    show_exception, exit_now = sys.excepthook, os._exit
    if main := frame_of(threading.main_thread().ident or 0):
        *_, (outermost, _) = traceback.walk_stack(main)
        _outermost_frames.append(outermost)

    def excepthook(kind: Any, error: BaseException, frames: Any) -> None:
        if error is getattr(sys, "last_value", None):  # not just shown by the program
            finish(error)
        show_exception(kind, error, frames)

    @functools.wraps(exit_now)
    def finish_and_exit(status: int) -> None:
        try:
            if not status:  # a failing exit may come from a watchdog while our locks are held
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


def file_sizes(folder: str) -> dict[str, int]:
    try:
        return {f.name: f.stat().st_size for f in os.scandir(folder) if f.name.endswith(".jsonl")}
    except OSError:
        return {}


def install() -> None:
    if SETTINGS not in os.environ:
        return
    settings = Settings(os.environ[SETTINGS])
    changes: dict[str, Callable[[Any], None]] = {
        "torch": functools.partial(_start_with_torch, settings),
        "multiprocessing.process": _finish_with_child,
    }
    for name in changes.keys() & sys.modules.keys():
        changes[name](sys.modules[name])
    # Patch `sys.exit` now, not when torch is imported: `sys.exit(main())` looks it up before `main`
    # runs.
    sys.exit = _noting_the_status(sys.exit)
    if quitter := getattr(builtins, "exit", None):
        type(quitter).__call__ = _noting_the_status(type(quitter).__call__)
    sys.meta_path.insert(0, _AfterImport(changes))
    before = file_sizes(settings.folder) if settings.launcher == os.getpid() else None

    @atexit.register
    def finish_at_exit() -> None:
        finish(_uncaught_error())
        if settings.launcher == os.getpid() and before == file_sizes(settings.folder):
            message = "nothing was recorded. Did the command train a torch model on this machine?"
            print(f"torchshim: {message}", file=sys.stderr)


def is_installed() -> bool:
    """This module has two names, one for `sitecustomize` and one in the package."""
    return any(hasattr(finder, "torchshim_changes") for finder in sys.meta_path)

"""Imports the modules named after the listening socket, and forks for each client."""

import contextlib
import gc
import importlib.util
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types


def fork_for_each_client(listener):
    """Returns only in a fork. The server ends when the tests close its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def supervise(child, connection):
    def follow_the_client():
        with contextlib.suppress(OSError):
            while connection.recv(16):
                os.kill(child, signal.SIGTERM)
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=follow_the_client).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        connection.send(str(status).encode())
    os._exit(0)


def take_over(streams, environment, folder, group):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    with contextlib.suppress(PermissionError):  # torchrun gives each rank a session of its own
        os.setpgid(0, group)


def redo_start_up():
    """The parts of starting Python and torch that differ from one process to the next."""
    import numpy
    import torch

    torch.seed()
    numpy.random.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")


def run_as_main(first, *rest):
    if first == "-u":
        return run_as_main(*rest)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv, sys.path[0] = [first, *rest[1:]], os.getcwd()
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        exec(rest[0], vars(main))
    else:
        main.__file__ = path = os.path.abspath(first)
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(path)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec")
        exec(code, vars(main))


gc.disable()
for name in sys.argv[2:]:
    importlib.import_module(name)
gc.freeze()
gc.enable()
with socket.socket(fileno=int(sys.argv[1])) as listener:
    connection = fork_for_each_client(listener)
with connection:
    request, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
    if child := os.fork():
        supervise(child, connection)
arguments, *surroundings = json.loads(request)
take_over(streams, *surroundings)
redo_start_up()
run_as_main(*arguments)

"""A stand-in for `python` that has imported torch already, which is most of a short job's time.

Each run is a fork of a server, with the caller's arguments, environment, folder and streams, and
it ends as Python does. A test of what happens before or during `import torch` needs the real one.
"""

import atexit
import functools
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
TORCH_MODULES = ("torch", "torch._dynamo", "torch.distributed.run", "torch.export.pt2_archive")


@functools.cache
def warm_python(*more_modules):
    """The path of the program. It takes a script, `-c` or `-m`."""
    folder = tempfile.TemporaryDirectory()
    address, program = Path(folder.name, "socket"), Path(folder.name, "python")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(address))
        listener.listen()
        server = subprocess.Popen(
            [
                sys.executable,
                HERE / "server.py",
                str(listener.fileno()),
                *TORCH_MODULES,
                *more_modules,
            ],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    client = shlex.join([sys.executable, "-IS", str(HERE / "client.py"), str(address)])
    program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o755)
    return str(program)

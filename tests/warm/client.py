"""Has the server run a command, passes SIGTERM on to it, and ends as it does."""

import json
import os
import signal
import socket
import sys

connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
connection.connect(sys.argv[1])
request = [sys.argv[2:], dict(os.environ), os.getcwd(), os.getpgrp()]
socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
signal.signal(signal.SIGTERM, lambda *_: connection.send(b"terminate"))
status = int(connection.recv(16))
if status < 0:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)

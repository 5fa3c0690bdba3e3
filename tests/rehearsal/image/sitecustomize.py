"""Makes a local Python process behave as in a container: loopback only, and without the packages that it would lack."""

import os
import socket
import sys


def _loopback_only(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()):
        with open(os.environ["REHEARSAL_STRAYS"], "a") as strays:
            strays.write(f"{host}\n")
        raise OSError(f"The rehearsal may reach only loopback, not {host}.")


if sys.orig_argv[1:3] != ["-m", "pip"]:
    sys.addaudithook(_loopback_only)
sys.modules.update(dict.fromkeys(os.environ.get("REHEARSAL_ABSENT", "").split()))

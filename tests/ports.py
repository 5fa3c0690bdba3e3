"""Addresses for servers that a test's own processes start later."""

import contextlib
import random
import socket


def free_address():
    """Its port and the next few lie below those that the system hands out, so no client takes one meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000, 8)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"

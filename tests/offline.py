"""Run a command in a network namespace where it can reach the given loopback ports, and nothing else.

Inside the namespace this file is a script: it listens on those ports, hands the sockets out, and becomes
the command. Outside, threads pass each connection on to the real port.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache

UNSHARE = ["unshare", "--net", "--map-root-user"]
SET_INTERFACE_FLAGS, UP = 0x8914, 1


@cache
def can_isolate():
    """Some containers, and every system but Linux, have no namespaces to give."""
    return bool(shutil.which("unshare")) and not subprocess.run([*UNSHARE, "true"]).returncode


def run_offline(command, ports, **options):
    """As `subprocess.run`."""
    if not can_isolate():
        return subprocess.run(command, **options)
    outside, inside = socket.socketpair()
    listeners = []

    def accept_all():
        for descriptor in socket.recv_fds(outside, 1, len(ports))[1]:
            listeners.append(socket.socket(fileno=descriptor))
            _start(_accept, listeners[-1])

    with outside, inside:
        _start(accept_all)
        launcher = [sys.executable, "-I", "-S", __file__, str(inside.fileno()), ",".join(map(str, ports))]
        try:
            return subprocess.run([*UNSHARE, *launcher, *command], pass_fds=[inside.fileno()], **options)
        finally:
            for listener in listeners:
                listener.shutdown(socket.SHUT_RDWR)


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _accept(listener):
    with listener, suppress(OSError):
        while True:
            _start(_relay, listener.accept()[0])


def _relay(client):
    with client, socket.create_connection(client.getsockname()) as server:
        sending = _start(_copy, client, server)
        _copy(server, client)
        sending.join()


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    _, descriptor, ports, *command = sys.argv
    with socket.socket(fileno=int(descriptor)) as channel, socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
        servers = [socket.create_server(("127.0.0.1", int(port))) for port in ports.split(",")]
        socket.send_fds(channel, [b"."], [server.fileno() for server in servers])
    os.execvp(command[0], command)

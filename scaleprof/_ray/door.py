"""Where a node's workers find their collector: a socket that only the same user may use."""

import os
import socket
import struct

_PEER = struct.Struct("iII")


def address(job: str, node: str) -> str:
    return f"\0scaleprof-ray-{job}-{node[:16]}"


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def peer_pid(link: socket.socket) -> int:
    """Raises PermissionError for another user, since the collector says which code to load."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
    pid, user, _ = _PEER.unpack(credentials)
    if user != os.geteuid():
        raise PermissionError("another user holds the collector's address")
    return int(pid)

"""Starts the sampler in a Ray worker. It needs only Ray and the standard library."""

import contextlib
import errno
import importlib.util
import json
import os
import socket
import sys
import time

from scaleprof._limits import shortage
from scaleprof._ray import door
from scaleprof._ray.mailbox import STOP, Mailbox
from scaleprof._record.detached import start_detached
from scaleprof._record.settings import BOOTSTRAP_FOLDER

# Well within the time that Ray gives a worker to start.
_LONGEST_WAIT_S = 15.0
_ATTEMPTS = 5


def join_collector(job: str, settings_json: str) -> None:
    import ray

    if sys.platform != "linux":
        raise RuntimeError("profiling needs Linux")
    if "SCALEPROF_LAUNCHER" in os.environ:
        raise RuntimeError("the node was started under scaleprof, whose profile has its workers")
    if why := shortage():
        raise RuntimeError(f"{why} to profile them safely")
    mailbox = Mailbox.of_this_process(job)
    if mailbox.request() == STOP:
        return
    context = ray.get_runtime_context()
    node = context.get_node_id()
    arguments = [job, node, context.gcs_address, settings_json]
    welcome = _knock(door.address(job, node), arguments)
    mailbox.announce(welcome["collector"])
    _start_sampler(welcome["launcher"])


def _knock(address: str, collector_arguments: list[str]) -> dict[str, str]:
    """The worker that gets the address starts the collector. All queue there until it answers."""
    for _ in range(_ATTEMPTS):
        with door.new_socket() as listener, door.new_socket() as link:
            try:
                listener.bind(address)
                listener.listen(socket.SOMAXCONN)
                # Ray kills a worker's children and its process group, and this is in neither.
                start_detached("scaleprof._ray.collector", collector_arguments, listener.fileno())
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            listener.close()
            link.settimeout(_LONGEST_WAIT_S)
            with contextlib.suppress(ConnectionError):  # it is ending, or not yet listening
                link.connect(address)
                door.peer_pid(link)
                if welcome := link.recv(1 << 16):
                    return dict(json.loads(welcome))
        time.sleep(0.05)
    raise RuntimeError("the node's collector does not start")


def _start_sampler(launcher: str) -> None:
    """As at the start of a launcher's program, and with the variables that its children need."""
    paths = filter(None, [BOOTSTRAP_FOLDER, os.environ.get("PYTHONPATH")])
    os.environ.update(SCALEPROF_LAUNCHER=launcher, PYTHONPATH=os.pathsep.join(paths))
    file = os.path.join(BOOTSTRAP_FOLDER, "sitecustomize.py")
    spec = importlib.util.spec_from_file_location("_scaleprof_bootstrap", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # it removes itself
    with contextlib.suppress(ImportError):  # it ends by importing the real sitecustomize, if any
        spec.loader.exec_module(module)

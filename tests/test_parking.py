"""Threads with nothing to do are parked. Those in a deadlock, or in a task, are not."""

import json
import signal
import sys

import pytest
from helpers import script
from test_checkpoints import SNAPSHOTS

from scaleprof._record.frames import Function, StackNode
from scaleprof._record.parking import Seat, is_parked

START = """
    import concurrent.futures, multiprocessing, os, queue, signal, socket, threading, time
    def start(*targets, daemon=True):
        threads = [threading.Thread(target=target, daemon=daemon) for target in targets]
        for thread in threads: thread.start()
        return threads
"""


def parked_by_marker(run):
    """For each line that ends in a comment, whether its wait is parked."""
    rows = [row for row in run.profile["lines"] if row["file"].endswith("script.py")]
    return {
        row["source"].partition("# ")[2]: row["parked_s"] > row["wait_s"] / 2
        for row in rows
        if "# " in row["source"] and row["wait_s"] > 0.2
    }


def assert_as_marked(run):
    """Markers begin with "idle" or "waits"."""
    lines = (run.folder / "script.py").read_text().splitlines()
    markers = [line.partition("# ")[2] for line in lines if "# " in line]
    assert parked_by_marker(run) == {marker: marker.startswith("idle") for marker in markers}


@pytest.mark.parametrize(
    ("daemon", "ending", "status"),
    [
        (False, "os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        (True, "pass", 0),
    ],
)
def test_threads_that_never_get_a_lock_are_not_parked(profile_source, daemon, ending, status):
    source = f"""
        first, second, seats = threading.Lock(), threading.RLock(), threading.Semaphore(0)
        held, never, jobs = threading.Condition(), threading.Condition(), queue.Queue()
        shared = multiprocessing.Lock()
        for each in (first, second, held, shared): each.acquire()
        def a():
            with first: pass  # waits for a lock
        def b():
            second.acquire()  # waits for an RLock
        def c():
            with seats: pass  # waits for a semaphore
        def d():
            with held: pass  # waits for a condition's lock
        def e():
            with never:
                while jobs.empty():
                    never.wait()  # waits for a condition
        def f():
            with shared: pass  # waits for a lock of processes
        def g():
            with dict(key=first).get("key"): pass  # waits for a lock that a call gives
        def worker():
            while True:
                with never:
                    while jobs.empty():
                        never.wait()  # idle on a condition
        def heartbeat():
            while True:
                time.sleep(0.1)  # idle heartbeat
        start(a, b, c, d, e, f, g, worker, heartbeat, daemon={daemon})
        time.sleep(0.8)
        {ending}
    """
    run = profile_source(script(START, source))
    assert run.profile["exit_code"] in (status, 128 - status)
    assert_as_marked(run)


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGINT"])
def test_threads_that_wait_for_each_other_are_not_parked(profile_source, ending):
    source = f"""
        ready, done, jobs = threading.Event(), threading.Event(), queue.Queue()
        def a():
            ready.wait()  # waits for b
            done.set()
        def b():
            done.wait()  # waits for a
            ready.set()
        def outer():
            pool.submit(print).result()  # waits for its own pool
        def worker():
            while True:
                jobs.get()  # idle worker
        def heartbeat():
            while not done.wait(0.05): pass  # idle heartbeat
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(outer)
        threads = start(a, b, worker, heartbeat)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.{ending}))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(2)
        try: threads[0].join()  # waits for the thread
        finally: os._exit(1)
    """
    assert_as_marked(profile_source(script(START, source)))


@pytest.mark.timing
def test_a_snapshot_shows_a_deadlock_while_it_lasts(run_in_folder, write_script):
    source = """
        def a():
            ready.wait()  # stuck
        ready = threading.Event()
        (thread,) = start(a)
        thread.join(2)
        ready.set()
        thread.join()
    """
    write_script(script(START, source))
    run = run_in_folder(sys.executable, "-c", script(SNAPSHOTS))
    ranked_s = [
        row["wait_s"] - row["parked_s"]
        for profile in json.loads(run.stdout)
        for row in profile["lines"]
        if "# stuck" in (row["source"] or "")
    ]
    assert max(ranked_s) > 0.9
    assert ranked_s[-1] < 0.1


def test_a_bystander_stays_parked_while_the_job_gets_on(profile_source):
    source = """
        def bystander():
            threading.Event().wait()  # idle for good
        def download():
            time.sleep(1.2)  # waits as its work
        start(bystander)
        start(download)[0].join()  # waits for the thread
    """
    assert_as_marked(profile_source(script(START, source)))


@pytest.mark.parametrize("daemon", [False, True])
def test_the_next_message_is_idle_and_a_tasks_input_is_not(profile_source, daemon):
    source = f"""
        import http.server
        (near, far), jobs = socket.socketpair(), queue.Queue()
        listener = socket.create_server(("127.0.0.1", 0))
        context = multiprocessing.get_context("fork")
        def reader():
            while True:
                message = near.recv(1)  # idle reader
                if not message: break
        def acceptor():
            while True:
                listener.accept()  # idle acceptor
        def worker():
            while (job := jobs.get()):
                near.recv(1)  # waits in a task
        def client():
            near.sendall(b"?")
            while near.recv(1): pass  # waits for an answer
        def batch():
            for _ in range(3):
                near.recv(1)  # waits in a batch
        def pooled():
            while True:
                near.recv(1)  # waits in a pool's task
        def child(tasks):
            while True:
                task = tasks.get()  # idle child
                if task is None: break
                time.sleep(task)  # waits in the child's task
        def serve():
            server = http.server.HTTPServer(("127.0.0.1", 0), None, bind_and_activate=False)
            server.socket = socket.create_server(("127.0.0.1", 0))
            server.serve_forever()  # idle server
        tasks = context.Queue()
        children = [context.Process(target=child, args=[tasks]), context.Process(target=serve)]
        [each.start() for each in children]
        tasks.put(0.4), jobs.put(1)
        start(reader, acceptor, worker, client, batch, daemon={daemon})
        concurrent.futures.ThreadPoolExecutor().submit(pooled)
        time.sleep(1.2)
        [each.kill() for each in children]
        os._exit(0)
    """
    assert_as_marked(profile_source(script(START, source)))


@pytest.mark.timing
def test_a_librarys_reader_is_parked_and_its_built_in_tasks_are_not(profile_source, write_script):
    library = """
        import os
        def from_io(inlet):
            header = os.read(inlet, 1)
            return header
        def receiver(inlet):
            try:
                while 1:
                    message = from_io(inlet)
                    if not message: break
            finally: pass
    """
    write_script(library, "site-packages/gateway.py")
    source = """
        import sys; sys.path.append(os.path.abspath("site-packages"))
        import gateway
        inlet, outlet = os.pipe()
        threading.Thread(target=gateway.receiver, args=[inlet]).start()
        concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 0.6).result()
        os.close(outlet)
    """
    run = profile_source(script(START, source))
    assert run.line("header = ", "site-packages/gateway.py")["parked_s"] > 0.5
    (task,) = [row for row in run.profile["lines"] if "fn(*" in (row["source"] or "")]
    assert task["wait_s"] - task["parked_s"] > 0.5


def library_stack(*places):
    node = None
    for place in places:
        path, name = place.split(":")
        node = StackNode(node, Function(name, f"/lib/{path}", False, path), 1)
    return node


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ("gunicorn/arbiter.py:wait_for_signals queue.py:get threading.py:wait", True),
        ("gunicorn/workers/sync.py:run_for_one gunicorn/workers/sync.py:wait", True),
        ("gunicorn/workers/gthread.py:run selectors.py:select", True),
        ("xdist/dsession.py:loop_once queue.py:get threading.py:wait", True),
        ("gevent/hub.py:run", True),
        ("gunicorn/workers/sync.py:handle gunicorn/http/unreader.py:chunk", False),
        ("socketserver.py:serve_forever app/views.py:get socket.py:readinto", False),
        ("dask/local.py:queue_get queue.py:get threading.py:wait", False),
    ],
)
def test_servers_idle_in_their_own_loops_alone(places, expected):
    for seat in (Seat.DRIVER, Seat.WORKER):
        assert is_parked(library_stack(*places.split()), seat) == expected


@pytest.mark.timing
def test_greenlets_waits_are_parked_and_said_to_be_unknown(profile_source, write_script):
    write_script("import time\ndef run(): time.sleep(0.4)", "site-packages/gevent/hub.py")
    run = profile_source('import runpy; runpy.run_path("site-packages/gevent/hub.py")["run"]()')
    assert run.line("runpy")["parked_s"] > 0.3
    assert any("Where greenlets wait is not known" in text for text in run.profile["warnings"])

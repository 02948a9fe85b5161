"""A recording outlives the faults of its own thread."""

import threading
import time

from scaleprof._record import recording as module
from scaleprof._record.border import Border
from scaleprof._record.settings import Settings


def new_recording():
    return module.Recording(["job"], {}, Border(), Settings(device_ids=[]))


def test_collecting_goes_on_after_memory_has_run_out():
    recording, turns = new_recording(), threading.Semaphore(0)

    def fail():
        turns.release()
        raise MemoryError

    recording.collector.resident.watch = lambda *_: fail()
    recording.start_collecting()
    assert all(turns.acquire(timeout=20) for _ in range(3))
    warnings = recording.finish(time.monotonic()).warnings
    assert warnings[0] == "Samples may be missing: scaleprof failed with MemoryError()."


def test_a_thread_that_cannot_start_is_a_warning(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(module, "start_thread", refuse)
    recording = new_recording()
    recording.start_collecting()
    assert "can't start new thread" in recording.finish(time.monotonic()).warnings[0]

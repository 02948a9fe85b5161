"""Keeps neuron-monitor running, and hands on its lines."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from scaleprof._devices.neuron_report import as_clause

LONGEST_SILENCE_S = 4.0
# The tool asks AWS about the instance before its first line, which can time out in a container.
LONGEST_START_S = 120.0
RESTART_DELAYS_S = (0.1, 0.5, 1.0)
LATE_RESTART_DELAY_S = 30.0
# A monitor that has run for this long earns the quick restarts back.
SOUND_RUN_S = 600.0
# Each process takes about 130 bytes a core and 700 a loaded model.
LONGEST_LINE_BYTES = 16 << 20

_CONFIG = {
    "period": "1s",  # the shortest; any spelling but whole seconds silently becomes five
    "neuron_runtimes": [
        {"tag_filter": ".*", "metrics": [{"type": "neuroncore_counters"}, {"type": "memory_used"}]}
    ],
    "system_metrics": [{"type": "memory_info"}],  # unused, but an empty list is not known to work
}
_EXEC_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "neuron_exec.py")
_CHUNK_BYTES = 1 << 16
_KEPT_STDERR_BYTES = 1024
_EXIT_WAIT_S = 1.0


class LineSplitter:
    """Cuts a stream into lines, and drops those that are too long to keep."""

    def __init__(self) -> None:
        self._unfinished: bytearray | None = bytearray()  # None within a line that is dropped

    def feed(self, chunk: bytes) -> list[bytes]:
        lines = []
        # Most chunks hold no line end, and `in` finds that out far faster than split().
        *line_ends, rest = chunk.split(b"\n") if b"\n" in chunk else [chunk]
        for line_end in line_ends:
            if self._unfinished is not None:
                lines.append(b"".join((self._unfinished, line_end)))
            self._unfinished = bytearray()
        if self._unfinished is not None:
            self._unfinished += rest
            if len(self._unfinished) > LONGEST_LINE_BYTES:
                self._unfinished = None
        return lines


class Monitor:
    """Runs the tool from a thread of its own, since the kernel ends it with that thread.

    That thread calls on_line(line), which says whether the line was a report, and
    on_failure(cause, is_final) whenever the tool hangs or ends. It is final once the quick
    restarts are used up.
    """

    def __init__(
        self, tool: str, on_line: Callable[[bytes], bool], on_failure: Callable[[str, bool], None]
    ) -> None:
        self._tool = tool
        self._on_line = on_line
        self._on_failure = on_failure
        self._stopping = threading.Event()
        self._lock = threading.Lock()  # keeps stop() from signalling a pid that has been reaped
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run, name="scaleprof-neuron", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._kill()
        if self._thread.is_alive():
            self._thread.join(_EXIT_WAIT_S)

    def _run(self) -> None:
        restarts = 0
        while True:
            started_s = time.monotonic()
            try:
                cause = self._run_once()
            except Exception as error:
                cause = f"could not be run ({error})"
            if self._stopping.is_set():
                return
            if time.monotonic() - started_s >= SOUND_RUN_S:
                restarts = 0
            is_final = restarts >= len(RESTART_DELAYS_S)
            after = f", after {restarts} restarts" if is_final else ""
            self._on_failure(f"neuron-monitor {cause}{after}", is_final)
            delay_s = LATE_RESTART_DELAY_S if is_final else RESTART_DELAYS_S[restarts]
            if self._stopping.wait(delay_s):
                return
            restarts += 1

    def _run_once(self) -> str:
        """Gives what became of the tool, as the rest of a clause."""
        arguments = [str(os.getpid()), self._tool, json.dumps(_CONFIG)]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", _EXEC_SCRIPT, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._process = process
        assert process.stdout
        assert process.stderr
        stderr_tail = bytearray()
        try:
            silence_s = self._follow(process.stdout.fileno(), process.stderr.fileno(), stderr_tail)
        finally:
            self._kill()
            process.stdout.close()
            process.stderr.close()
            with suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
                process.wait(_EXIT_WAIT_S)
        if silence_s or process.returncode is None:
            return f"gave no report for {silence_s or LONGEST_SILENCE_S:g} s"
        return _describe_end(process.returncode, stderr_tail)

    def _follow(self, stdout: int, stderr: int, stderr_tail: bytearray) -> float | None:
        """Reads until the output ends, or gives the time for which no report has come."""
        poller = select.poll()
        poller.register(stdout, select.POLLIN)
        poller.register(stderr, select.POLLIN)
        splitter = LineSplitter()
        step_s = LONGEST_SILENCE_S / 4
        silence_s, limit_s, checked_s = 0.0, LONGEST_START_S, time.monotonic()
        while silence_s < limit_s and not self._stopping.is_set():
            ready = dict(poller.poll(step_s * 1000))
            now_s = time.monotonic()
            # A longer step means that we were suspended, which is no fault of the tool's.
            silence_s += min(now_s - checked_s, step_s)
            checked_s = now_s
            if stderr in ready:
                chunk = os.read(stderr, _CHUNK_BYTES)
                stderr_tail[:] = (stderr_tail + chunk)[-_KEPT_STDERR_BYTES:]
                if not chunk:
                    poller.unregister(stderr)
            if stdout in ready:
                chunk = os.read(stdout, _CHUNK_BYTES)
                if not chunk:
                    return None
                for line in splitter.feed(chunk):
                    if self._on_line(line):
                        silence_s, limit_s = 0.0, LONGEST_SILENCE_S
        return limit_s

    def _kill(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                for kill in (os.kill, os.killpg):  # it may not have made its group yet
                    with suppress(OSError):
                        kill(process.pid, signal.SIGKILL)


def _describe_end(returncode: int, stderr_tail: bytearray) -> str:
    if returncode < 0:
        return f"was ended by signal {-returncode}"
    last_words = as_clause(stderr_tail.decode(errors="replace").strip().rpartition("\n")[2])
    return f"exited with status {returncode}" + (f" ({last_words})" if last_words else "")

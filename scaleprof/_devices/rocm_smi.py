"""Runs rocm-smi for machines whose sysfs cannot be read. One call serves all cards."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from scaleprof._devices.backend import DeviceLostError, Reading
from scaleprof._devices.lifetime import end_with_starting_thread
from scaleprof._devices.presence import ROCM_TOOLS_FOLDER, find_tool
from scaleprof._devices.rocm_smi_json import CardReport, parse_reports

# Each call starts a Python interpreter and ROCm's library.
ROCM_SMI_POLL_PERIOD_S = 1.0
_TIMEOUT_S = 4.0
_OPTIONS = (
    *("--showid", "--showbus", "--showproductname", "--showuniqueid", "--showuse"),
    *("--showmeminfo", "vram", "--showpower", "--showvoltage", "--showtemp", "--json"),
)
_ENERGY_OPTION = "--showenergycounter"
_USAGE_ERROR_STATUS = 2


class RocmSmiError(Exception):
    """Why rocm-smi gave no cards, as a clause."""


def find_rocm_smi() -> str | None:
    return find_tool("rocm-smi", ROCM_TOOLS_FOLDER)


class RocmSmi:
    def __init__(self, executable: str) -> None:
        self._command = [executable, _ENERGY_OPTION, *_OPTIONS]
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lock = threading.Lock()  # held during a call, so that other cards wait for its answer
        self._reports: list[CardReport] = []
        self._failure: str | None = None
        self._answered_s = 0.0
        self._served: set[CardReport] = set()

    def cards(self) -> list["RocmSmiCard"]:
        with self._lock:
            self._refresh()
            if self._failure:
                raise RocmSmiError(self._failure)
            return [RocmSmiCard(self, report) for report in self._reports]

    def read(self, card: CardReport) -> Reading:
        with self._lock:
            age_s = time.monotonic() - self._answered_s
            if card in self._served or age_s > ROCM_SMI_POLL_PERIOD_S / 2:
                self._refresh()
            self._served.add(card)
            for report in self._reports:
                # The numbers shift when a card is lost.
                if (report.address or report.number) == (card.address or card.number):
                    return report.reading
            raise DeviceLostError(self._failure or "rocm-smi no longer lists it")

    def close(self) -> None:
        self._is_closed = True
        if process := self._process:
            _kill(process)

    def _refresh(self) -> None:
        try:
            self._reports, self._failure = self._ask(), None
        except RocmSmiError as error:
            self._reports, self._failure = [], str(error)
        self._answered_s = time.monotonic()
        self._served.clear()

    def _ask(self) -> list[CardReport]:
        status, output, complaints = self._run()
        # The status is no guide: one unsupported reading makes it a failure.
        if reports := parse_reports(output):
            return reports
        if status == _USAGE_ERROR_STATUS and _ENERGY_OPTION in complaints:
            with suppress(ValueError):
                self._command.remove(_ENERGY_OPTION)  # old releases lack it
                return self._ask()
        last_line = (complaints.strip() or output.strip()).rpartition("\n")[2][:200]
        raise RocmSmiError("rocm-smi lists no cards" + (f" ({last_line})" if last_line else ""))

    def _run(self) -> tuple[int, str, str]:
        try:
            self._process = process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                preexec_fn=partial(_set_apart, os.getpid()),
            )
        except OSError as error:
            raise RocmSmiError(f"rocm-smi cannot be started ({error.strerror})") from None
        with process:
            if self._is_closed:
                _kill(process)
            try:
                streams = process.communicate(timeout=_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                _kill(process)
                raise RocmSmiError(f"rocm-smi did not answer within {_TIMEOUT_S:g} s") from None
        output, complaints = (stream.decode(errors="replace") for stream in streams)
        return process.returncode, output, complaints


class RocmSmiCard:
    uses_host_memory = False
    render_minors: Sequence[int] = ()

    def __init__(self, tool: RocmSmi, report: CardReport) -> None:
        self._tool = tool
        self._first_report = report
        self.address = report.address
        self.name = report.name
        self.unique_id = report.unique_id
        self.total_memory_bytes = report.total_memory_bytes

    def read(self, *, full: bool) -> Reading:
        return self._tool.read(self._first_report)

    def memory_busy_pct(self) -> None:
        return None


def _set_apart(parent_pid: int) -> None:
    end_with_starting_thread(parent_pid)
    os.setpgid(0, 0)  # so that a time-out reaches its children


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:  # else its pid may be another's by now
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)

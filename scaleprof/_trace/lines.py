"""The lines of a trace's profile, with the kernels that they launched and the idle time on them."""

import numpy as np

from scaleprof._activity import LineKey
from scaleprof._job import Job
from scaleprof._model import Line, LineDevice, Place, Profile
from scaleprof._trace.stacks import Stacks
from scaleprof._trace.tables import Floats
from scaleprof._trace.tracks import Nodes

UNKNOWN_LAUNCHER = "unknown launcher"


class Lines:
    def __init__(self, profile: Profile, stacks: Stacks) -> None:
        job = Job(profile)
        self._lines: list[Line] = []
        numbers: dict[LineKey, int] = {}
        line_of_stack = []
        for stack, user_part in enumerate(job.user_stacks):
            node = stacks.node_of_stack[stack if user_part is None else user_part]
            call = node.call
            number = numbers.setdefault((call.file, call.line), len(numbers))
            if number == len(self._lines):
                self._lines.append(Line(file=call.file, line=call.line, is_user_code=False))
            line = self._lines[number]
            line.function = line.function or call.function
            line.is_user_code |= call.is_user_code
            line.stands_for_function |= node.stands_for_function
            line_of_stack.append(number)
        for cost in profile.stack_costs:
            self._lines[line_of_stack[cost.stack]].add(cost)
        nowhere = len(self._lines)
        self._lines.append(Line(file=f"<{UNKNOWN_LAUNCHER}>", line=0, function=UNKNOWN_LAUNCHER))
        self._line_of_node = np.array(
            [nowhere if stack is None else line_of_stack[stack] for stack in stacks.stack_of_node]
        )

    def add_kernels(self, device: str, launchers: Nodes, kernel_ns: Floats) -> None:
        counts = self._by_line(launchers, np.ones(len(launchers)))
        seconds = self._by_line(launchers, kernel_ns / 1e9)
        for line, count, kernel_s in zip(self._lines, counts, seconds, strict=True):
            if count:
                line.devices[device] = LineDevice(
                    resolved=True, kernel_count=int(count), kernel_s=float(kernel_s)
                )

    def add_states(self, device: str, busy_ns: Floats, all_ns: Floats) -> None:
        """After the kernels. Both go by node. Time in no call is on no line."""
        every_node = np.arange(len(all_ns), dtype=np.int32)
        busy, whole = (self._by_line(every_node, each / 1e9) for each in (busy_ns, all_ns))
        busy[-1] = whole[-1] = 0.0
        for line, busy_s, all_s in zip(self._lines, busy.tolist(), whole.tolist(), strict=True):
            if all_s or device in line.devices:
                no_kernels = LineDevice(resolved=True, kernel_count=0, kernel_s=0.0)
                figure = line.devices.setdefault(device, no_kernels)
                figure.utilization_pct = min(100.0, 100 * (busy_s / all_s)) if all_s else None
                figure.busy_s, figure.idle_s = busy_s, max(0.0, all_s - busy_s)

    def main_launcher(self, launchers: Nodes, kernel_ns: Floats) -> Place | None:
        totals = self._by_line(launchers, kernel_ns + 1)[:-1]  # one that takes no time counts too
        if not totals.any():
            return None
        line = self._lines[totals.argmax()]
        return Place(file=line.file, line=line.line)

    def ranked(self) -> list[Line]:
        used = (line for line in self._lines if line.wall_s or line.devices)
        return sorted(used, key=lambda line: -line.ranked_s)

    def _by_line(self, nodes: Nodes, amounts: Floats) -> Floats:
        return np.bincount(self._line_of_node[nodes], amounts, len(self._lines)).astype(float)

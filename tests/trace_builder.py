"""Builds small traces in Kineto's format. Times are in microseconds."""

import itertools
import json

from scaleprof._profile_json import load_profile, to_json
from scaleprof._trace.border import Border
from scaleprof._trace.files import find_files
from scaleprof._trace.importer import import_files

BASE_NS = 1_790_000_000 * 10**9
BLOCKS = "blocks per SM"
OCCUPANCY = "est. achieved occupancy %"
AUTOGRAD = 777  # a thread


class TraceBuilder:
    def __init__(self, pid=100, offset=0, **metadata):
        self.pid, self.offset = pid, offset
        self.events = []
        self.metadata = metadata
        self._ids = itertools.count(1)

    def span(self, category, name, ts, dur, tid=None, args=None, pid=None):
        pid = self.pid if pid is None else pid
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid or self.pid}
        self.events.append(event | {"ts": self.offset + ts, "dur": dur, "args": args or {}})
        return self.events[-1]

    def step(self, number, ts, dur):
        return self.annotation(f"ProfilerStep#{number}", ts, dur)

    def annotation(self, name, ts, dur, tid=None):
        return self.span("user_annotation", name, ts, dur, tid)

    def python(self, name, ts, dur, tid=None):
        return self.span("python_function", name, ts, dur, tid)

    def operator(self, name, ts, dur, tid=None, args=None):
        return self.span("cpu_op", name, ts, dur, tid, args)

    def runtime(self, name, ts, dur, tid=None, category="cuda_runtime"):
        """Returns its correlation."""
        correlation = next(self._ids)
        self.span(category, name, ts, dur, tid, {"correlation": correlation})
        return correlation

    def kernel(self, name, ts, dur, launch=None, tid=None, device=0, stream=7, args=None):
        """`launch` is the time of its launch."""
        figures = {"device": device, "stream": stream, BLOCKS: 1.0, OCCUPANCY: 50}
        if launch is not None:
            figures["correlation"] = self.runtime("cudaLaunchKernel", launch, 1, tid)
        return self.span("kernel", name, ts, dur, stream, figures | (args or {}), pid=device)

    def flow(self, forward_ts, backward_ts, backward_tid):
        common = {"id": next(self._ids), "cat": "fwdbwd", "name": "fwdbwd", "pid": self.pid}
        self.events.append({"ph": "s", "tid": self.pid, "ts": forward_ts, **common})
        self.events.append({"ph": "f", "tid": backward_tid, "ts": backward_ts, **common})

    def text(self):
        gpus = [{"id": n, "name": f"GPU {n}", "totalGlobalMem": 2**34} for n in range(4)]
        head = json.dumps({"schemaVersion": 1, "deviceProperties": gpus, **self.metadata})[:-1]
        events = ",\n  ".join(map(json.dumps, self.events))
        return f'{head},\n"traceEvents": [\n  {events}\n],\n"baseTimeNanoseconds": {BASE_NS}\n}}\n'

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text())
        return path


def one_step(**keywords):
    """Lasts 1000 µs, of which the GPU works for 400."""
    trace = TraceBuilder(**keywords)
    trace.step(1, 0, 1000)
    trace.operator("aten::mm", 10, 20)
    trace.kernel("gemm", 100, 300, launch=15)
    trace.operator("aten::relu", 500, 20)
    trace.kernel("relu", 600, 100, launch=505, args={BLOCKS: 0.5, OCCUPANCY: 10})
    return trace


def imported(*paths, **border):
    """Checks on the way that the result can be saved and loaded."""
    profile = import_files(find_files(list(map(str, paths))), Border(**border))
    saved = paths[0].parent / ".profile"
    saved.write_text(to_json(profile))
    load_profile(str(saved))
    return profile

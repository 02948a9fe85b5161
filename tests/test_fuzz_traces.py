"""A damaged trace is refused in a sentence, or else gives a profile that can be reported."""

import gzip
import json

from fuzzing import JSON_PIECES, capped, counted, edited, examples, spliced
from fuzzing.reports import report_every_way
from hypothesis import given
from trace_builder import AUTOGRAD, imported, one_step

from scaleprof._errors import UsageError


def _sample(rank):
    trace = one_step(distributedInfo={"rank": rank, "world_size": 2}, host_name="a", pid=9 + rank)
    trace.python("train.py(3): <module>", 0, 2000)
    trace.python("train.py(10): step", 5, 600)
    trace.python("<built-in method mm of type object at 0x1>", 8, 30)
    trace.step(2, 1000, 900)
    shared = {"Sequence number": 4, "External id": 5, "Call stack": "train.py(11): step;"}
    trace.operator("aten::addmm", 1010, 50, args=shared)
    trace.operator("AddmmBackward0", 1200, 90, AUTOGRAD, shared | {"Fwd thread id": 1})
    trace.flow(1010, 1200, AUTOGRAD)
    trace.kernel("ncclKernel_AllReduce", 1300, 200, launch=1210, tid=AUTOGRAD, device=1)
    copy = {"device": 0, "stream": 7, "correlation": trace.runtime("cudaMemcpyAsync", 1500, 5)}
    trace.span("gpu_memcpy", "Memcpy HtoD", 1510, 40, 7, copy | {"bytes": 64}, pid=0)
    trace.runtime("cudaStreamSynchronize", 1520, 200)
    trace.annotation("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 1750, 99)
    memory = {"Device Type": 1, "Device Id": 0, "Total Allocated": 9, "Total Reserved": 99}
    trace.span("cpu_instant_event", "[memory]", 20, 0, args=memory)["ph"] = "i"
    trace.span("", "thread_name", 0, 0, args={"name": "thread 9 (python)"})["ph"] = "M"
    return trace.text()


TEXTS = [_sample(rank).encode() for rank in (0, 1)]
DOCUMENT = json.loads(TEXTS[0])
EDITED = edited([DOCUMENT], most_edits=8).map(lambda document: json.dumps(document).encode())
DAMAGED = EDITED | spliced([TEXTS[0], gzip.compress(TEXTS[0])], JSON_PIECES)


@examples(200, accepted=0.4)
@given(DAMAGED)
def test_a_damaged_trace_gives_a_profile_that_loads(tmp_path, data):
    (tmp_path / "damaged.json").write_bytes(data)
    with capped():
        profile = _imported_or_refused(tmp_path / "damaged.json")
    counted(profile and profile.kernels)


@examples(15, accepted=0.4)
@given(EDITED)
def test_it_can_be_reported_beside_a_sound_one(tmp_path, data):
    (tmp_path / "damaged.json").write_bytes(data)
    (tmp_path / "sound.json").write_bytes(TEXTS[1])
    with capped():
        paths = tmp_path / "damaged.json", tmp_path / "sound.json"
        if profile := counted(_imported_or_refused(*paths)):
            report_every_way(profile)


def _imported_or_refused(*paths):
    try:
        return imported(*paths)
    except UsageError as error:
        refusal = str(error)
    assert "damaged.json" in refusal  # and not the profile that was made of it
    return None

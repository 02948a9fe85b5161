"""The JSON Schema in the package, against the model and against real profiles."""

import json
import re
from importlib import resources
from pathlib import Path

import pytest
from export_profiles import HOSTILE, full_profile_with_text, two_rank_profile
from helpers import SPIN, script
from jsonschema import Draft202012Validator
from make_schema import ROOT, schema_text
from profiles import idling_profile, unknown_profile
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

from scaleprof._errors import UsageError
from scaleprof._profile_json import load_profile, to_json

TEXT = resources.files("scaleprof").joinpath("profile.schema.json").read_text()
SCHEMA = json.loads(TEXT)
OBJECTS = {"Profile": SCHEMA, **SCHEMA["$defs"]}
SAVED = sorted((Path(__file__).parent / "saved_profiles").glob("*.json"))


def faults(document):
    return [error.json_path for error in Draft202012Validator(SCHEMA).iter_errors(document)]


def test_the_schema_is_that_of_the_model():
    Draft202012Validator.check_schema(SCHEMA)
    assert schema_text() == TEXT, "run `python tests/make_schema.py`"


def test_every_key_is_described_in_the_schema_and_in_the_manual():
    manual = (ROOT / "docs" / "profile-format.md").read_text()
    keys = [(key, entry) for each in OBJECTS.values() for key, entry in each["properties"].items()]
    assert [name for name, entry in [*OBJECTS.items(), *keys] if not entry["description"]] == []
    assert {key for key, _ in keys} - set(re.findall(r"`(\w+)`", manual)) == set()


def test_saved_and_made_up_profiles_are_valid():
    made = [
        two_rank_profile(),
        idling_profile(),
        unknown_profile(),
        full_profile_with_text(HOSTILE),
    ]
    for text in [*(path.read_text() for path in SAVED), *map(to_json, made)]:
        assert faults(json.loads(text)) == []


def test_what_run_monitor_and_merge_write_is_valid(scaleprof, profile_source, gpus):
    env = gpus({"utilization": 40, "memory_bytes": 1 << 30})
    source = script(
        SPIN,
        """
        import asyncio, os
        kept = b"x" * 30_000_000
        asyncio.run(asyncio.sleep(0.2))
        if os.fork():
            os.wait()
        spin(0.3)
        """,
    )
    runs = [
        profile_source(source, "--memory", "--json", "-o", "a.json", env=env),
        scaleprof("monitor", "--json", "--duration", "0.5", "--interval", "0.1", env=env),
        scaleprof("merge", "--json", "a.json", SAVED[0]),
    ]
    for run in runs:
        document = json.loads(run.stdout)
        assert document["devices"][0]["timeline"]["time_s"]
        assert faults(document) == []


def test_what_import_writes_is_valid_and_exports(scaleprof, tmp_path):
    def event(category, name, start_us, length_us, pid=7, **arguments):
        times = {"ts": start_us, "dur": length_us}
        return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": 7, **times} | {
            "args": arguments
        }

    events = [
        event("user_annotation", "ProfilerStep#3", 0, 9000),
        event("cpu_op", "aten::mm", 100, 2000),
        event("cuda_runtime", "cudaLaunchKernel", 200, 50, correlation=1),
        event("kernel", "gemm", 300, 4000, pid=0, device=0, stream=7, correlation=1),
    ]
    (tmp_path / "in.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    run = scaleprof("import", "in.json", "--json", "-o", "out.trace.json", "-o", "out.md")
    document = json.loads(run.stdout)
    assert (len(document["kernels"]), len(document["steps"]), faults(document)) == (1, 1, [])
    assert '"step 3"' in (tmp_path / "out.trace.json").read_text()
    assert "| `gemm` | `nvidia:0` | 1 | 4.00 ms |" in (tmp_path / "out.md").read_text()


def test_keys_from_a_later_release_are_allowed():
    document = json.loads(to_json(two_rank_profile()))
    document["new"] = document["lines"][0]["new"] = document["devices"][0]["new"] = [1]
    assert faults(document) == []


@pytest.mark.parametrize(
    ("table", "key", "value"),
    [
        ("lines", "python_s", None),
        ("lines", "wait_s", -1),
        ("lines", "devices", {"nvidia:0": {"resolved": 1}}),
        ("processes", "pid", "7"),
        ("devices", "timeline", {"time_s": ["1"]}),
        ("stack_costs", "samples", 1.5),
    ],
)
def test_the_schema_refuses_what_loading_refuses(tmp_path, table, key, value):
    document = json.loads(to_json(two_rank_profile()))
    document[table][0][key] = value
    (fault,) = faults(document)
    assert fault.startswith(f"$.{table}[0].{key}")
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=rf"{table}\[0\]\.{key}"):
        load_profile(str(tmp_path / "bad.json"))

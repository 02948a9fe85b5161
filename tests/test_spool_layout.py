"""The C and the Python agree on the spool's records, and neither can change alone."""

import re
from pathlib import Path

import pytest

from scaleprof._record import spool
from scaleprof._record.extension import load_extension

NATIVE = Path(__file__).parents[1] / "src/native"


def compiled():
    return load_extension().SpoolReader.layout()


def test_the_python_expects_what_was_compiled():
    assert spool.layout_differences(compiled()) == []


@pytest.mark.parametrize(
    "change",
    [
        {"SampleRecord.user_ns": "32q", "SampleRecord.system_ns": "24q"},
        {"StackFrame.line": "8Q"},
        {"TaskFact": "32"},
        {"SAMPLE_STANDING": "64"},
        {"RECORD_NEW": "99"},
    ],
    ids=["swapped", "type", "size", "constant", "kind"],
)
def test_a_change_on_one_side_is_named(change):
    assert spool.layout_differences(compiled() | change) == sorted(change)


def test_every_record_and_constant_of_the_headers_is_compared():
    headers = [NATIVE / "spool_format.h", *NATIVE.glob("*_records.h")]
    text = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in headers), flags=re.S)
    records = re.findall(r"^typedef struct \{.*?^\} (\w+);", text, re.M | re.S)
    enums = "".join(re.findall(r"enum (\{.*?\})", text, re.S))
    constants = re.findall(r"[{,]\s*([A-Z]\w+)", enums)
    writers_own = {"Spool", *(name for name in constants if name.startswith("MAX_"))}
    assert {"SampleRecord", "TaskFact", "RECORD_LOAD", "HEAP_IS_LAST"} <= {*records, *constants}
    assert {*records, *constants} - writers_own - compiled().keys() == set()

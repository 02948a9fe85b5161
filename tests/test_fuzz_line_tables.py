"""The sampler's decoder of line tables, against CPython's."""

import ctypes
import os
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pytest
from fuzzing import SCALE, counted, examples, spliced
from hypothesis import given
from hypothesis import strategies as st

TESTS = Path(__file__).parent
NO_LINE = -(2**63)
MOST_UNITS_PER_BYTE = 64


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    library = tmp_path_factory.mktemp("decoder") / "line_table.so"
    options = ["-shared", "-fPIC", "-O1", "-I", TESTS.parent / "src/native"]
    options += ["-isystem", sysconfig.get_path("include"), *os.environ.get("CFLAGS", "").split()]
    subprocess.run(["cc", *options, "-o", library, TESTS / "fuzzing/line_table.c"], check=True)
    function, line_at = ctypes.CDLL(library).decode, ctypes.CDLL(library).line_at
    size = function.restype = ctypes.c_ssize_t
    function.argtypes = ctypes.c_char_p, size, ctypes.c_int, ctypes.c_void_p, size
    line_at.restype, line_at.argtypes = ctypes.c_int64, (ctypes.c_char_p, size, ctypes.c_int, size)

    def run(table, first_line):
        lines = (ctypes.c_int64 * (MOST_UNITS_PER_BYTE * len(table) + 1))()
        lines = lines[: function(table, len(table), first_line, lines, len(lines))]
        for position in range(0, len(lines), 1 + len(lines) // 50):
            assert line_at(table, len(table), first_line, position) == lines[position]
        return lines

    return run


def assert_agrees(decode, code):
    expected = [
        NO_LINE if line is None else line
        for start, end, line in code.co_lines()
        for _ in range(start, end, 2)
    ]
    assert decode(code.co_linetable, code.co_firstlineno) == expected, code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            assert_agrees(decode, each)


def test_the_standard_library(decode):
    library = Path(os.__file__).parent
    paths = sorted(library.glob("*.py") if SCALE else library.glob("asyncio/*.py"))
    assert len(paths) > 20
    for path in paths:
        assert_agrees(decode, compile(path.read_bytes(), path, "exec"))


STATEMENTS = [
    "x = f(a,{gap}{pad}b)",
    "for x in y:{gap} if x: continue{gap} f(x)",
    "try:{gap} f()\nexcept E as e:{gap} g()\nfinally:{gap} h()",
    "with a as b:{gap} f([x for x in{gap}{pad}y])",
    "def f():{gap} yield from g({pad}1)",
    "async def f():{gap} async with a: await b",
    "x = [" + "a, " * 300 + "{gap}]",
]
GAPS = st.sampled_from([1, 2, 3, 31, 32, 127, 128, 129, 255, 2048, 70_000])


@examples(60)
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), GAPS, GAPS), min_size=1, max_size=5))
def test_far_jumps_and_long_lines(decode, parts):
    texts = (text.format(gap="\n" * gap, pad=" " * pad) for text, gap, pad in parts)
    assert_agrees(decode, compile("\n".join(texts), "<made>", "exec"))


ENDLESS_NUMBER = [b"\xe8" + b"\x7f" * 500 + b"\x3f", b"\xf7" + b"\x7e" * 6 + b"\x3e"]


@examples(300, accepted=0.4)
@given(
    st.binary() | spliced([assert_agrees.__code__.co_linetable], ENDLESS_NUMBER),
    st.sampled_from([0, 1, 2**31 - 1]),
    st.data(),
)
def test_any_bytes_give_lines_that_later_bytes_do_not_change(decode, table, first_line, data):
    lines = counted(decode(table, first_line))
    assert len(lines) <= len(table) * (8 if sys.version_info >= (3, 11) else MOST_UNITS_PER_BYTE)
    earlier = decode(table[: data.draw(st.integers(0, len(table)))], first_line)
    assert earlier == lines[: len(earlier)]

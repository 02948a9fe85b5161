"""Holds each frame of a profile against what the compiler makes of the same source."""

import functools
import os
import re
import types
from collections import defaultdict

from stress import made_code

_MADE = {made_code.file_of(number): number for number in range(made_code.KINDS)}
_FOLDS = ("<rare ", "<recursive calls>")
_SOURCELESS = re.compile(
    r"<(frozen [\w.]+|string|script|callers|scrambled|truncated|brief library calls"
    r"|recursive calls|rare calls|rare generated code)>"
    r"( \(version \d+\))?"
)


@functools.cache
def _lines_by_function(file):
    """None where the source is not to be had."""
    if file in _MADE:
        source = made_code.source_of(_MADE[file]).encode()
    elif os.path.isfile(file):
        with open(file, "rb") as stream:
            source = stream.read()
    else:
        return None
    never = {n for n, text in enumerate(source.split(b"\n"), 1) if text.endswith(b"  # never")}
    lines, waiting = defaultdict(set), [compile(source, file, "exec", dont_inherit=True)]
    while waiting:
        code = waiting.pop()
        own = {code.co_firstlineno, *(line or 1 for _, _, line in code.co_lines())}
        lines[getattr(code, "co_qualname", code.co_name)] |= own - never
        waiting += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return lines


def _is_in_its_source(frame):
    lines = _lines_by_function(frame["file"])
    if lines is None:
        return _SOURCELESS.fullmatch(frame["file"])
    return frame["line"] in lines.get(frame["function"], ())


def _may_call(caller, frame):
    """The collector and signal handlers can run other code anywhere, but never made code."""
    number = _MADE.get(frame["file"])
    if number is None or caller["file"] == "<truncated>" or caller["file"].startswith(_FOLDS):
        return True
    if frame["function"] == "<module>":
        return caller["function"] == "run_and_drop"
    if frame["function"].startswith("outer_"):
        return caller["function"] == f"caller_{number % made_code.CALLERS}"
    outer = f"outer_{made_code.tag_of(number)}", 20 * number + 2
    return (caller["function"], caller["line"]) == outer


def _label(frame):
    return f"{frame['function']} at {frame['file']}:{frame['line']}"


def _without_version(frame):
    """Made code that was compiled just before a block has no text, and so is a version apart."""
    return frame | {"file": re.sub(r"^(<made .*>) \(version \d+\)$", r"\1", frame["file"])}


def wrong_frames(profile):
    frames, stacks = list(map(_without_version, profile["frames"])), profile["stacks"]
    wrong = {f"there is no {_label(frame)}" for frame in frames if not _is_in_its_source(frame)}
    for stack in stacks:
        if stack["caller"] is not None:
            caller, frame = frames[stacks[stack["caller"]]["frame"]], frames[stack["frame"]]
            if not _may_call(caller, frame):
                wrong.add(f"{_label(caller)} never calls {_label(frame)}")
    return sorted(wrong)


def samples_in_made_code(profile):
    return sum(line["samples"] for line in profile["lines"] if line["file"] in _MADE)

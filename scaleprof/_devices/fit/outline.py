"""What a line's place in its source says about the lines that the sampler may have missed.

It goes by indentation, since the compiler's time and memory have no limit.
"""

import re

from scaleprof._file_access import open_regular, patiently

_LOOP = re.compile(r"\s*(async\s+for|for|while)\b")
_FUNCTION = re.compile(r"\s*(?:async\s+)?def\s+(\w+)")
_CALL = re.compile(r"\b(\w+)\(")
_ONLY_A_SLEEP = re.compile(r"\s*(time\.)?sleep\([^;]*\)\s*(#.*)?$")
_MOST_BYTES = 2 << 20
_LONGEST_LINE = 1000
_MOST_SEARCHED_LINES = 200_000  # each caller and each loop takes a pass over the file


class Outline:
    """Of one file. Its lines go by their numbers."""

    def __init__(self, file: str) -> None:
        self._texts = ["", *_texts_of(file)]
        self._parents = [0] * len(self._texts)  # the line that opens each line's block
        self._ends = list(range(len(self._texts)))  # the last line of the block that each opens
        opened: list[tuple[int, int]] = []
        for number, text in enumerate(self._texts):
            code = text.lstrip()
            # A closing bracket may end a header that takes several lines.
            if code and code[0] not in "#)]}":
                indent = len(text) - len(code)
                while opened and opened[-1][0] >= indent:
                    opened.pop()
                self._parents[number] = opened[-1][1] if opened else 0
                for _, header in opened:
                    self._ends[header] = number
                opened.append((indent, number))

    def has(self, line: int) -> bool:
        return 0 < line < len(self._texts)

    def only_sleeps(self, line: int) -> bool:
        return self.has(line) and bool(_ONLY_A_SLEEP.match(self._texts[line]))

    def runs_once(self, line: int) -> bool:
        """Whether it lies outside all functions, and all loops of several lines."""
        return self.has(line) and not self._repeating_header(line)

    def loops_around(self, line: int) -> list[set[int]]:
        """The lines of its innermost loop, or else of each loop here that calls its function."""
        loops, todo, seen = [], [line] if self.has(line) else [], {0}
        while todo:
            if (header := self._repeating_header(todo.pop())) in seen:
                continue
            seen.add(header)
            if (len(seen) - 3) * len(self._texts) > _MOST_SEARCHED_LINES:
                return [set()]  # as for a loop none of whose lines is ever seen
            if function := _FUNCTION.match(self._texts[header]):
                call = re.compile(rf"\b{function[1]}\(")
                todo += [number for number, text in enumerate(self._texts) if call.search(text)]
            else:
                loops.append(self._reached_from(header))
        return loops

    def _repeating_header(self, line: int) -> int:
        while line:
            text = self._texts[line]
            if _FUNCTION.match(text) or (_LOOP.match(text) and self._ends[line] > line):
                break
            line = self._parents[line]
        return line

    def _reached_from(self, header: int) -> set[int]:
        """The lines of its block, and of the functions here that those call."""
        functions = {
            match[1]: number
            for number, text in enumerate(self._texts)
            if (match := _FUNCTION.match(text))
        }
        lines: set[int] = set()
        todo = [header]
        while todo:
            first = todo.pop()
            for number in range(first, self._ends[first] + 1):
                lines.add(number)
                called = _CALL.findall(self._texts[number])
                todo += [functions.pop(name) for name in called if name in functions]
        return lines


def _texts_of(file: str) -> list[str]:
    def read() -> bytes:
        with open_regular(file) as source:
            return source.read(_MOST_BYTES)

    try:
        lines = patiently(file, read).splitlines()
    except (OSError, ValueError):
        return []
    return [line[:_LONGEST_LINE].decode(errors="replace") for line in lines]

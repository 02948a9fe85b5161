"""A trace file as blocks of UTF-8, whether or not it is packed, and the limits on what it holds."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

from scaleprof._errors import UsageError

MOST_NESTING = 100
MOST_EVENT_BYTES = 16 << 20
MAX_EVENT_VALUES = 500_000
MOST_UNPACKED_GB = 16.0

PROFILE_START = re.compile(rb'\s*\{\s*"format"\s*:\s*"scaleprof"')

_BLOCK_BYTES = 1 << 18


class NotATrace(UsageError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(
            f"{path} is not a PyTorch trace ({reason}); give a file that torch.profiler's "
            "export_chrome_trace or tensorboard_trace_handler wrote"
        )


@dataclass
class Source:
    path: str
    most_unpacked_gb: float = MOST_UNPACKED_GB
    on_progress: Callable[[int, int], object] | None = None  # bytes of the file, and unpacked
    is_damaged: bool = False  # its packing is cut off or broken

    def blocks(self) -> Iterator[bytes]:
        blocks, start = self._unpacked(), b""
        while len(start) < len(codecs.BOM_UTF8) and (block := next(blocks, b"")):
            start += block
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return map(str.encode, codecs.iterdecode(chain([start], blocks), "utf-16", "replace"))
        return chain([start.removeprefix(codecs.BOM_UTF8)], blocks)

    def _unpacked(self) -> Iterator[bytes]:
        try:
            with open(self.path, "rb") as file:
                stream = gzip.GzipFile(fileobj=file) if file.peek(1)[:1] == b"\x1f" else file
                yield from self._read(stream, file)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            self.is_damaged = True
        except OSError as error:
            raise UsageError(
                f"cannot read {self.path} ({error.strerror}); give the path of a PyTorch trace"
            ) from None

    def _read(self, stream: io.BufferedIOBase, file: io.BufferedIOBase) -> Iterator[bytes]:
        unpacked_bytes = 0
        # read() would drop what it has unpacked when it meets the cut.
        while block := stream.read1(_BLOCK_BYTES):
            unpacked_bytes += len(block)
            if unpacked_bytes > self.most_unpacked_gb * 1e9:
                raise UsageError(
                    f"{self.path} holds more than the limit of {self.most_unpacked_gb:g} GB "
                    "unpacked; trace fewer steps or raise --max-unpacked-gb"
                )
            if self.on_progress and file.seekable():
                self.on_progress(file.tell(), unpacked_bytes)
            yield block

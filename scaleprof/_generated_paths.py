"""Tells the files that compilers generate by their paths."""

import re

# Compilers keep what they generate in cache folders, or in files that they name by a hash.
_GENERATED_PATH = re.compile(
    r"/\.([^/]*cache[^/]*|triton)/|/torchinductor_[^/]*/|([a-z2-7]{40}|[0-9a-f]{32})[^/]*$"
)


def is_generated_path(path: str) -> bool:
    return bool(_GENERATED_PATH.search(path))

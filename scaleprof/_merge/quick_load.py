"""Loads a profile's stacks as columns, without the objects that a merge would only discard."""

import typing
from collections.abc import Iterable
from typing import Any

from scaleprof import _profile_json as reader
from scaleprof._merge.stacks import TABLES, Columns
from scaleprof._model import Profile

_HINTS = {table: typing.get_type_hints(model) for table, model in TABLES.items()}


def quick_load(path: str) -> tuple[Profile, dict[str, Columns]] | None:
    """None for a file that is not just as scaleprof writes it, which load_profile must judge."""
    document: Any = reader.read_document(path)
    try:
        version = document["version"]
        if (document["format"], version, type(version)) != (reader.FORMAT, reader.VERSION, int):
            return None
        tables = {table: _columns(document[table], hints) for table, hints in _HINTS.items()}
        if not all(type(document.pop(table)) is list for table in TABLES):
            return None
        profile: Profile = reader.reader_of(Profile)(document)
        reader.check_counts(profile)
    except (KeyError, TypeError, reader.BadValue):
        return None
    are_right = all(
        reader.need_no_change(hint, tables[table][name])
        for table, hints in _HINTS.items()
        for name, hint in hints.items()
    )
    are_right = are_right and min(tables["stack_costs"]["samples"], default=0) >= 0
    return (profile, tables) if are_right and _references_hold(profile, tables) else None


def _columns(rows: Any, names: Iterable[str]) -> Columns:
    """By the parser's own strings for the keys, which a dict finds without comparing them."""
    own = {key: key for key in rows[0]} if rows else {}
    return {name: reader.column(rows, own.get(name, name)) for name in names}


def _references_hold(profile: Profile, tables: dict[str, Columns]) -> bool:
    callers, costs, moments = tables["stacks"]["caller"], tables["stack_costs"], tables["moments"]
    references = (
        ([thread.process for thread in profile.threads], len(profile.processes)),
        (tables["stacks"]["frame"], len(tables["frames"]["file"])),
        (costs["thread"], len(profile.threads)),
        (costs["stack"], len(callers)),
        (moments["thread"], len(profile.threads)),
        (moments["stack"], len(callers)),
        ([step.process for step in profile.steps], len(profile.processes)),
    )
    return all(
        min(indexes) >= 0 and max(indexes) < limit for indexes, limit in references if indexes
    ) and all(caller is None or 0 <= caller < index for index, caller in enumerate(callers))

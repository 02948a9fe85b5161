"""A damaged profile is refused in a sentence, or else every command can work with it."""

import dataclasses
import gzip
import json
import tempfile
from pathlib import Path

import pytest
from export_profiles import full_profile_with_text, two_rank_profile
from fuzzing import JSON_PIECES, capped, counted, edited, examples, spliced
from fuzzing.reports import (
    assert_loads_again,
    diff_every_way,
    merged,
    report_every_way,
    report_one_process,
)
from hypothesis import given
from profiles import idling_profile, loop_profile, ranks_profile

from scaleprof._errors import UsageError
from scaleprof._model import Statistics
from scaleprof._profile_json import load_profile, to_json


def _samples():
    traced = dataclasses.replace(two_rank_profile(), from_trace=True)
    traced.kernels = full_profile_with_text("").kernels
    watched = dataclasses.replace(idling_profile(), sampled_lines=False, lines=[], findings=[])
    watched.devices[0].statistics = {"power_w": Statistics(count=2, mean=1.0, std=0.5)}
    others = loop_profile(2), idling_profile(), ranks_profile(3), full_profile_with_text("")
    profiles = (two_rank_profile(), traced, watched, *others)
    return [to_json(dataclasses.replace(each, started_unix_s=1.7e9)) for each in profiles]


TEXTS = _samples()
DOCUMENTS = list(map(json.loads, TEXTS))
FILES = [pack(text.encode()) for text in TEXTS[:2] for pack in (bytes, gzip.compress)]


def does_load(document):
    with tempfile.TemporaryDirectory() as folder:
        return loaded(Path(folder, "edited.json"), document) is not None


LOADABLE = edited(DOCUMENTS, strangeness=0, most_edits=20, is_kept=does_load)
DAMAGED = spliced(FILES, JSON_PIECES) | edited(DOCUMENTS, strangeness=0.8, most_edits=2)
DAMAGED |= edited(DOCUMENTS, strangeness=0, most_edits=2)


def loaded(path, data):
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    try:
        return load_profile(str(path))
    except UsageError as error:
        refusal = str(error)
    assert path.name in refusal
    return None


@examples(200, accepted=0.2)
@given(DAMAGED)
def test_a_damaged_file_is_refused_by_view_and_merge_alike(tmp_path, data):
    with capped():
        is_loaded = counted(loaded(tmp_path / "damaged.json", data)) is not None
        assert (merged(tmp_path / "damaged.json") is not None) == is_loaded


@examples(25, accepted=0.5)
@given(LOADABLE)
def test_what_loads_can_be_reported(tmp_path, document):
    with capped():
        profile = loaded(tmp_path / "odd.json", document)
        counted(document not in DOCUMENTS)
        report_every_way(profile)
        assert_loads_again(profile, tmp_path)
        report_one_process(profile)


@examples(20, accepted=0.3)
@given(LOADABLE, LOADABLE)
def test_what_loads_can_be_merged_and_compared(tmp_path, first, second):
    paths = tmp_path / "first.json", tmp_path / "second.json"
    with capped():
        assert loaded(paths[0], first)
        assert loaded(paths[1], second)
        diff_every_way(*paths)
        if profile := counted(merged(*paths)):
            report_every_way(profile)


@pytest.mark.parametrize(
    ("table", "key"), [("lines", "samples"), ("stack_costs", "samples"), ("threads", "count")]
)
def test_a_negative_count_is_refused(tmp_path, table, key):
    document = json.loads(TEXTS[0])
    document[table][1][key] = -1
    path = tmp_path / "odd.json"
    path.write_text(json.dumps(document))
    with pytest.raises(UsageError, match=rf"{table}\[1\].{key} should be a whole number, 0 or"):
        load_profile(str(path))
    assert merged(path) is None


@pytest.mark.parametrize(("written", "read"), [(5e-324, 0), (1e-300, 0), (1e-9, 1e-9)])
def test_an_amount_too_small_to_divide_by_is_zero(tmp_path, written, read):
    document = json.loads(to_json(loop_profile(2)))
    workers = [cost for cost in document["stack_costs"] if cost["thread"] == 2]
    for cost in workers:
        cost.update(python_s=written, native_s=0, system_s=0, wait_s=0, parked_s=0)
    path = tmp_path / "odd.json"
    path.write_text(json.dumps(document))
    profile = load_profile(str(path))
    report_every_way(profile)
    assert {cost.python_s for cost in profile.stack_costs if cost.thread == 2} == {read}
    report_every_way(merged(path))

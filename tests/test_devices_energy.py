"""Whose energy a profile counts."""

import json

import pytest
from profiles import make_device, make_profile
from test_merge import gpu, merged, rank

from scaleprof._profile_json import to_json


@pytest.mark.parametrize(("sampled_lines", "energy_j"), [(True, 8000), (False, 12_000)])
def test_a_merged_job_leaves_out_unused_devices_and_a_monitor_does_not(sampled_lines, energy_j):
    devices = [gpu(index, used_by_job=used) for index, used in enumerate([True, None, False])]
    parts = [rank(number, devices=devices, sampled_lines=sampled_lines) for number in range(2)]
    assert merged(*parts).energy_j == energy_j


def test_an_older_profile_keeps_the_energy_that_it_saved(scaleprof, tmp_path):
    devices = [make_device(0, energy_j=920.0), make_device(1, energy_j=4500.0, used_by_job=False)]
    (tmp_path / "old.json").write_text(to_json(make_profile(devices=devices, energy_j=5420.0)))
    assert scaleprof("view", "old.json", "-o", "new.json").returncode == 0
    saved = json.loads((tmp_path / "new.json").read_text())
    assert [saved["energy_j"], *(each["energy_j"] for each in saved["devices"])] == [
        5420,
        920,
        4500,
    ]

"""An output is no more readable than the files whose text it copies."""

import json
import os
import struct

import pytest
from helpers import SPIN, script
from profiles import training_profile
from trace_builder import TraceBuilder

import scaleprof as api
from scaleprof import _outputs
from scaleprof._delivery import rescue
from scaleprof._outputs import Output
from scaleprof._permissions import restrictions_of
from scaleprof._profile_json import to_json

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to give a file to any group")
OTHER_GROUP = 4242


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode(path):
    return path.stat().st_mode & 0o777


def made(path, permissions, text=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(permissions)
    return path


def copied(source, path):
    Output(str(path)).replace_with(b"text", restrictions=restrictions_of(str(source)))
    return mode(path)


@pytest.mark.parametrize("has_unnamed_files", [True, False])
@pytest.mark.parametrize(
    ("source", "replaced", "expected"),
    [
        (0o644, None, 0o644),
        (0o777, None, 0o644),
        (0o444, None, 0o644),
        (0o640, None, 0o640),
        (0o400, None, 0o600),
        (0o604, None, 0o600),
        (0o600, 0o666, 0o600),
        (0o640, 0o664, 0o660),
        (0o644, 0o600, 0o600),
        (0o644, 0o664, 0o664),
    ],
    ids=lambda value: value and oct(value),
)
def test_the_mode_is_the_narrower_of_the_usual_one_and_the_sources(
    tmp_path, monkeypatch, has_unnamed_files, source, replaced, expected
):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE")
    if replaced:
        made(tmp_path / "out.json", replaced)
    assert copied(made(tmp_path / "a.py", source), tmp_path / "out.json") == expected


def test_a_draft_is_private_from_its_creation(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")
    monkeypatch.setattr(_outputs.Output, "_set_permissions", lambda *_: None)
    assert copied(made(tmp_path / "a.py", 0o640), tmp_path / "out.json") == 0o600


def test_a_private_folder_counts_unless_it_holds_the_output_too(tmp_path):
    source = made(tmp_path / "home" / "a.py", 0o644)
    source.parent.chmod(0o700)
    (tmp_path / "link.py").symlink_to(source)
    assert copied(source, tmp_path / "home" / "out.json") == 0o644
    assert copied(source, tmp_path / "home.json") == 0o600
    assert copied(tmp_path / "link.py", tmp_path / "linked.json") == 0o600


def test_a_file_in_a_zip_is_as_private_as_the_archive(tmp_path):
    assert copied(made(tmp_path / "a.zip", 0o600) / "a.py", tmp_path / "out.json") == 0o600


@needs_root
def test_only_the_sources_own_group_is_let_in(tmp_path):
    source, shared = made(tmp_path / "a.py", 0o640), made(tmp_path / "shared.json", 0o640)
    for path in (source, shared):
        os.chown(path, -1, OTHER_GROUP)
    assert copied(source, tmp_path / "out.json") == 0o600
    assert (copied(source, shared), shared.stat().st_gid) == (0o640, OTHER_GROUP)


def test_the_mask_of_an_access_control_list_is_not_taken_for_the_group(tmp_path):
    source = made(tmp_path / "a.py", 0o600)
    # The owner, one more user, the group, the mask and the others.
    entries = [(1, 6, -1), (2, 4, 4242), (4, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(source, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no access control lists")
    assert (mode(source), copied(source, tmp_path / "out.json")) == (0o640, 0o600)


@pytest.mark.parametrize(
    ("first_mode", "later", "options", "expected"),
    [
        (0o644, "", [], 0o644),
        (0o600, "os.remove('settings.py')", [], 0o600),
        (0o644, "os.chmod('settings.py', 0o600)", [], 0o600),
        (0o600, "", ["--no-source"], 0o644),
    ],
    ids=["public", "deleted", "made private", "no source"],
)
def test_a_run_follows_the_files_that_it_quotes(
    profile_source, tmp_path, first_mode, later, options, expected
):
    made(tmp_path / "settings.py", first_mode, script(SPIN, "spin(0.05); time.sleep(0.6)"))
    run = profile_source(f"import os, settings; {later}", "-q", *options)
    assert ("spinning" in json.dumps(run.profile["sources"])) == (not options)
    assert [mode(path) for path in tmp_path.glob("scaleprof.*")] == [expected] * 2


@pytest.mark.parametrize(
    "command",
    [
        "view a.json",
        "view a.json --no-source",
        "merge a.json",
        "diff b.json a.json",
        "import t.json",
    ],
)
def test_what_is_made_from_a_private_file_is_private(scaleprof, tmp_path, command):
    trace = TraceBuilder()
    trace.operator("aten::mm", 0, 100)
    made(tmp_path / "t.json", 0o600, json.dumps({"traceEvents": trace.events}))
    made(tmp_path / "a.json", 0o600, to_json(training_profile()))
    made(tmp_path / "b.json", 0o644, to_json(training_profile()))
    assert scaleprof(*command.split(), "-q", "-o", "out.md").returncode == 0
    assert mode(tmp_path / "out.md") == 0o600


@pytest.mark.parametrize("permissions", [0o600, 0o644], ids=oct)
@pytest.mark.parametrize("source", [True, False])
def test_a_loaded_profile_is_saved_as_private_as_its_file(tmp_path, permissions, source):
    path = made(tmp_path / "a.json", permissions, to_json(training_profile()))
    api.load(path).save(tmp_path / "out.md", source=source)
    assert mode(tmp_path / "out.md") == permissions


def test_a_rescued_profile_stays_private_when_it_is_moved(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    profile = training_profile()
    profile.restrictions = restrictions_of(str(made(tmp_path / "a.py", 0o600)))
    rescue(profile)
    assert [mode(path) for path in tmp_path.glob("scaleprof-*/*")] == [0o600]

"""The launcher holds few of a job's texts, and no file or text can make it hang."""

import gc
import os
import threading
import time
import zipfile

import pytest

from scaleprof import _file_access
from scaleprof._masking import profiles
from scaleprof._model import Profile
from scaleprof._permissions import Restriction
from scaleprof._record import compiler
from scaleprof._record.loads import Load, Loads
from scaleprof._record.source_text import Code, SourceText, restrictions_now
from scaleprof._record.sources import Sources
from scaleprof._record.spool import LoadKind


def held_bytes(prefix):
    gc.collect()
    texts = [each for each in gc.get_objects() if isinstance(each, SourceText)]
    return sum(each.held_bytes for each in texts if each._file.startswith(prefix))


def test_files_that_nothing_refers_to_are_let_go(tmp_path):
    sources = Sources()
    for number in range(300):
        (path := tmp_path / f"{number}.py").write_text(f"x = {number}\n" * 5000)
        source = sources.on_disk(str(path), is_needed=True)
        assert sources.on_disk(str(path), is_needed=True) is source
        sources.version(str(path), source, is_transient=True)
        if sources.is_crowded:
            sources.keep_only({str(tmp_path / "7.py")})
    assert held_bytes(str(tmp_path)) < 5 << 20
    assert sources.line(str(tmp_path / "7.py"), 2) == "x = 7"
    assert sources.line(str(tmp_path / "8.py"), 2) is None


def test_a_late_version_under_a_reloader_has_its_text_and_a_new_name():
    sources, names = Sources(), set()
    for number in range(1000):
        text = SourceText.in_memory("a.py", f"same()\nedited({number})\n")
        version = sources.version("a.py", text, is_transient=number > 0)
        names.add(version.name)
        if sources.is_crowded:
            sources.keep_only({"a.py", version.name})
    assert len(names) == 1000
    assert version.place(1) == ("a.py", 1)
    assert sources.line(*version.place(2)) == "edited(999)"


def test_of_many_large_texts_the_sampled_lines_outlast_the_rest():
    sources = Sources()
    for number in range(40):
        text = f"work({number})\n" + "#" * (1 << 20)
        source = SourceText.in_memory(f"large{number}.py", text, is_private=True)
        sources.version(f"large{number}.py", source).place(1)
    assert held_bytes("large") < 13 << 20
    assert [sources.line(f"large{n}.py", 1) for n in range(40)] == [f"work({n})" for n in range(40)]
    assert sources.restrictions["large0.py"] == {Restriction("large0.py", None)}
    assert sources.version("large0.py", None).line(1) is None
    again = SourceText.in_memory("large1.py", "work(1)\n" + "#" * (1 << 20))
    assert sources.version("large1.py", again).name == "large1.py"
    assert sources.line("large1.py", 2) == "#" * 1000


def test_a_process_keeps_its_latest_compiled_texts():
    loads = Loads(0.0)
    for number in range(2000):
        source = SourceText.in_memory(f"<text {number}>", "x = 1\n" * 1000)
        loads.add(f"<text {number}>", Load(LoadKind.TEXT, source, is_certain=True))
    assert held_bytes("<text") < 4 << 20
    assert [file for file, _ in loads.texts()][-1] == "<text 1999>"

    def text_of(file):
        return loads.text_of(Code("f", 1, 0), file, None, iter(()), is_library=False)

    assert text_of("<text 1999>") is source
    loads.add("<text 0>", Load(LoadKind.TEXT, source, is_certain=True))
    assert text_of("<text 0>") is None  # the function may be from the text that was let go


def test_matching_two_versions_has_a_limit_on_its_work(monkeypatch):
    from difflib import SequenceMatcher

    compared, find = [], SequenceMatcher.find_longest_match

    def counted(matcher, *bounds):
        compared.append(bounds[1] - bounds[0])
        return find(matcher, *bounds)

    monkeypatch.setattr(SequenceMatcher, "find_longest_match", counted)
    sources = Sources()
    for other in "ab":
        text = "\n".join(f"{other}\nx = {number}" for number in range(2400))
        version = sources.version("a.py", SourceText.in_memory("a.py", text))
    assert version.place(2) == ("a.py", 2)
    assert sum(compared) < 110_000


def test_the_masker_forgets_what_the_last_profile_did_not_hold(monkeypatch):
    masked = []
    monkeypatch.setattr(profiles, "mask_command", lambda words: masked.append(words) or words)
    masker = profiles.Masker()
    for name in "aabca":
        masker.masked(Profile(command=[name], elapsed_s=1.0, lines=[]))
    assert masked == [["a"], ["b"], ["c"], ["a"]]


@pytest.mark.parametrize("path", ["/dev/zero", "/dev/tty", "/"])
def test_what_is_no_regular_file_has_no_text(path):
    assert SourceText.on_disk(path) is None


@pytest.mark.parametrize("member", ["", "/module.py"])
def test_a_file_that_becomes_a_pipe_before_it_is_read(tmp_path, member):
    with zipfile.ZipFile(path := tmp_path / "a.py", "w") as archive:
        archive.writestr("module.py", "x = 1")
    source = SourceText.on_disk(f"{path}{member}")
    path.unlink()
    os.mkfifo(path)
    assert source.text is None
    assert not _file_access._stuck


def test_a_mount_that_hangs_costs_one_wait_and_only_its_own_text(tmp_path, monkeypatch):
    for folder in ("dead", "alive"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.py").write_text("x = 1")
    dead, is_back, calls, stat = str(tmp_path / "dead/a.py"), threading.Event(), [], os.stat

    def hanging(path, **options):
        if path == dead:
            calls.append(path)
            is_back.wait()
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", hanging)
    try:
        with monkeypatch.context() as briefly:
            briefly.setattr(_file_access, "LONGEST_WAIT_S", 0.01)
            assert [SourceText.on_disk(dead) for _ in range(5)] == [None] * 5
        assert restrictions_now([dead]) == {Restriction(dead, None)}
        assert SourceText.on_disk(str(tmp_path / "alive/a.py")).text == "x = 1"
        assert len(calls) <= 1
    finally:
        is_back.set()
    (reader,) = _file_access._stuck
    reader.outcomes.put(reader.outcomes.get())  # waits for it to return
    assert SourceText.on_disk(dead).text == "x = 1"


def nested_finally_blocks(depth):
    """Each block doubles the code of those inside it."""
    blocks = "".join(f"{' ' * n}try: x()\n{' ' * n}finally:\n" for n in range(depth))
    return blocks + f"{' ' * depth}y()\n" * 100


@pytest.mark.parametrize(
    "text", [nested_finally_blocks(19), "x = " + "1+" * 400_000 + "1"], ids=["slow", "deep"]
)
def test_a_text_that_is_too_much_for_the_compiler_costs_only_itself(text, monkeypatch):
    with monkeypatch.context() as briefly:
        briefly.setattr(compiler, "_MOST_CPU_S", 0.5)
        assert compiler.compile_text(text, 0) == compiler.Compiled()
    assert len(compiler.compile_text("def f(): pass", 0).codes) == 2


@pytest.mark.parametrize(("kind", "is_library"), [(LoadKind.TREE, False), (LoadKind.CACHED, True)])
def test_an_unchanged_file_has_one_version_though_nothing_compiles(
    tmp_path, monkeypatch, kind, is_library
):
    compiler.stop_compiler()
    monkeypatch.setattr(compiler, "_SOURCE", "raise SystemExit")
    (path := tmp_path / "a.py").write_text("def f(): pass")
    source = SourceText.on_disk(str(path))

    def text_of_process(started_s):
        loads = Loads(started_s)
        loads.add(str(path), Load(kind, source))
        return loads.text_of(Code("f", 1, 0), str(path), source, iter(()), is_library)

    assert text_of_process(time.time() + 10) is source
    assert text_of_process(time.time() - 10) is None  # it was written after the process started

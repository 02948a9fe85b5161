"""The manual agrees with itself and with the commands."""

import ast
import functools
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from conftest import SCALEPROF

import scaleprof
from scaleprof._cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
README, COMMANDS_PAGE = ROOT / "README.md", ROOT / "docs" / "commands.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTION = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
EVERYWHERE = {"-h", "--help", "--version"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def samples(text, *languages):
    return [code for language, code in FENCE.findall(text) if language in languages]


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    targets = re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", text_of(page)))
    parts = (target.partition("#") for target in targets if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def real_options(command):
    shown = subprocess.run(
        [*SCALEPROF, command, "--help"], capture_output=True, text=True, check=True, timeout=120
    )
    rows = re.findall(r"^  (-.*?)(?:  |$)", shown.stdout, re.MULTILINE)
    return set(OPTION.findall(" ".join(rows)))


def listed_options(heading):
    """Those in the section's usage, and in the first column of its tables."""
    section = text_of(COMMANDS_PAGE).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    usage = " ".join(samples(section, "text"))
    first_cells = re.findall(r"^\|(.*?)\|", section, re.MULTILINE)
    listed = set(OPTION.findall(" ".join([usage.replace("-m MODULE", ""), *first_cells])))
    return listed | (listed_options("Report options") if "REPORT OPTIONS" in usage else set())


def options_used(line):
    """The command of a line of shell, and the options that scaleprof itself would get."""
    words = shlex.split(line, comments=True)[1:]
    command = words.pop(0) if words[0] in COMMANDS else "run"
    used = set()
    for word in words:
        if word in ("--", "-m") or word.endswith(".py"):
            break
        if word.startswith("-"):
            used.add(word)
    return command, used


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    found = links(page)
    assert [path for path, _ in found if not path.exists()] == []
    assert [(path.name, name) for path, name in found if name and name not in anchors(path)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in links(README)} == {README}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_s_section_lists_the_options_of_its_help(command):
    assert listed_options(command) | EVERYWHERE == real_options(command)


def test_sample_commands_use_real_options():
    scripts = "".join(code for page in PAGES for code in samples(text_of(page), "sh"))
    lines = [line for line in scripts.splitlines() if line.startswith("scaleprof ")]
    assert lines
    for line in lines:
        command, used = options_used(line)
        assert used <= real_options(command), line


def test_python_samples_parse_and_use_public_names():
    trees = [ast.parse(code) for page in PAGES for code in samples(text_of(page), "python")]
    used = {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "scaleprof"
    }
    assert used
    assert used <= set(scaleprof.__all__)


def test_every_public_name_is_in_the_manual():
    named = set(re.findall(r"scaleprof\.(\w+)", text_of(ROOT / "docs" / "python-api.md")))
    assert set(scaleprof.__all__) - named == {"__version__"}

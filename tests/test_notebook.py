"""The magics, in a real kernel."""

import html
import json
import re
import sys

import pytest
from helpers import SPIN, cpu

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

CELLS = {
    "load": "%load_ext scaleprof",
    "define": SPIN.strip(),
    "cell": (
        "%%scaleprof -o 'my cell.json' --device none\n"
        "kept = '</iframe>$HOME {braces}'\n"
        "spin(0.3)\n"
        "time.sleep(0.3)  # nap\n"
        "kept"
    ),
    "line": (
        "def local(seconds):\n"
        "    %scaleprof --output=~/line.json --rate 100 spin(seconds)\n"
        "local(0.2)"
    ),
    "fails": "%%scaleprof\nspin(0.1)\n1 / 0",
    "option": "%scaleprof --memroy spin(0.1)",
    "device": "%scaleprof --device nvidia:99 spin(0.1)",
    "awaits": "%%scaleprof\nimport asyncio\nawait asyncio.sleep(0)",
    "block": (
        "import asyncio, scaleprof\n"
        "with scaleprof.profile() as run:\n    await asyncio.sleep(0.1)\n    time.sleep(0.2)\nrun"
    ),
    "after": "import threading\nprint([t for t in threading.enumerate() if 'scaleprof' in t.name])",
    "rate": "%scaleprof --rate=fast spin(0.1)",
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """The folder, and each cell's outputs. The kernel listens on sockets in that folder."""
    from jupyter_client import AsyncKernelManager

    folder = tmp_path_factory.mktemp("notebook")
    manager = AsyncKernelManager(transport="ipc", ip=str(folder / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in CELLS.values()])
    client = nbclient.NotebookClient(book, km=manager, allow_errors=True, timeout=60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        patch.setenv("HOME", str(folder))
        client.execute(cwd=str(folder), cleanup_kc=True)
    return folder, {name: cell.outputs for name, cell in zip(CELLS, book.cells, strict=True)}


def page_in(output):
    (escaped,) = re.findall(r'sandbox="allow-scripts".* srcdoc="([^"]*)"', output.data["text/html"])
    return html.unescape(escaped)


@pytest.mark.timing
def test_a_cell_shows_its_source_the_page_and_its_value(notebook):
    folder, outputs = notebook
    assert outputs["load"] == []
    shown, value = outputs["cell"]
    assert "# nap" in page_in(shown)
    assert shown.data["text/html"].count("</iframe>") == 1
    assert "# spinning" in shown.data["text/plain"]
    assert value.data["text/plain"] == "'</iframe>$HOME {braces}'"

    lines = json.loads((folder / "my cell.json").read_text())["lines"]
    by_place = {(row["file"], row["line"]): row for row in lines}
    assert cpu(by_place["Cell In[2]", 5]) == pytest.approx(0.3, abs=0.06)
    assert by_place["Cell In[3]", 4]["source"] == "time.sleep(0.3)  # nap"
    assert by_place["Cell In[3]", 4]["wait_s"] > 0.25


@pytest.mark.timing
def test_a_statement_sees_local_names(notebook):
    folder, outputs = notebook
    assert [output.output_type for output in outputs["line"]] == ["display_data"]
    lines = json.loads((folder / "line.json").read_text())["lines"]
    assert max(map(cpu, lines)) == pytest.approx(0.2, abs=0.05)
    assert max(line["samples"] for line in lines) == pytest.approx(20, abs=8)


def test_a_cell_that_fails_shows_its_profile_and_then_its_error(notebook):
    shown, error = notebook[1]["fails"]
    assert "# spinning" in page_in(shown)
    assert error.ename == "ZeroDivisionError"


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("option", "'--memroy'"),
        ("device", "no device 'nvidia:99'"),
        ("awaits", "cannot await"),
        ("rate", "the rate 'fast'"),
    ],
)
def test_a_mistake_gets_one_sentence(notebook, cell, words):
    (output,) = notebook[1][cell]
    assert words in output.text
    assert output.text.count("\n") == 1


def test_a_block_that_awaits_shows_as_the_page_and_nothing_is_left_running(notebook):
    (value,) = notebook[1]["block"]
    assert "Cell In[9]" in page_in(value)
    assert notebook[1]["after"][0].text == "[]\n"

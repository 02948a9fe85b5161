"""The program has the terminal as it would without the profiler, under a real shell."""

import json
import os
import pty
import select
import shlex
import signal
import subprocess

import pytest
from conftest import SCALEPROF
from helpers import wait_until

PROMPT = "shell> "


class Shell:
    def __init__(self, keyboard):
        self._keyboard = keyboard
        self._screen = ""

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def run(self, ending="\n"):
        self.type(shlex.join([*SCALEPROF, "--quiet", "script.py"]) + ending)

    def expect(self, text):
        """Returns what was shown before it."""

        def is_shown():
            while text not in self._screen and select.select([self._keyboard], [], [], 0)[0]:
                self._screen += os.read(self._keyboard, 4096).decode(errors="replace")
            return text in self._screen

        try:
            wait_until(is_shown)
        except AssertionError:
            pytest.fail(f"{text!r} is not in {self._screen!r}")
        before, _, self._screen = self._screen.partition(text)
        return before

    def status(self):
        self.expect(PROMPT)
        self.type("echo $? is the $((1 + 1))nd\n")
        return int(self.expect(" is the 2nd").split()[-1])


@pytest.fixture
def shell(tmp_path):
    keyboard, device = pty.openpty()

    def log_in():
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN):
            signal.signal(number, signal.SIG_DFL)
        os.close(os.open(os.ttyname(device), os.O_RDWR))  # makes it the controlling one

    with subprocess.Popen(
        ["bash", "--norc", "--noediting", "-i"],
        cwd=tmp_path,
        env={**os.environ, "PS1": PROMPT, "HISTFILE": "", "TERM": "dumb"},
        stdin=device,
        stdout=device,
        stderr=device,
        start_new_session=True,
        preexec_fn=log_in,
    ) as process:
        session = Shell(keyboard)
        session.expect(PROMPT)
        yield session
        process.send_signal(signal.SIGHUP)  # which it passes on to its jobs
        os.close(keyboard)
    os.close(device)


def test_the_program_has_a_terminal_and_can_ask_for_a_password(shell, write_script):
    write_script("""
        import getpass, os
        print("terminals:", sum(map(os.isatty, range(3))), os.tcgetpgrp(0) == os.getpgrp())
        raise SystemExit(len(getpass.getpass("Word? ")))
    """)
    shell.run()
    shell.expect("terminals: 3 True")
    shell.expect("Word? ")
    shell.type("seven77\n")
    assert shell.status() == 7


@pytest.mark.parametrize("first", ["", "import os; os.setpgrp()"], ids=["plain", "own group"])
def test_ctrl_z_fg_and_ctrl_c(shell, write_script, tmp_path, first):
    write_script(f"{first}\nwhile True: print(input('more? ').upper())")
    shell.run()
    for word in ("one", "two"):
        shell.expect("more? ")
        shell.type(f"{word}\n")
        shell.expect(word.upper())
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.expect(PROMPT)
    shell.type("fg\n")
    shell.expect("script.py")
    shell.type("three\n")
    shell.expect("THREE")
    shell.type("\x03")
    assert shell.status() == 128 + signal.SIGINT
    assert json.loads((tmp_path / "scaleprof.json").read_text())["exit_code"] == -signal.SIGINT


@pytest.mark.parametrize("first", ["", "import os; os.setpgrp()"], ids=["plain", "own group"])
def test_a_background_job_stops_to_read_and_goes_on_in_front(shell, write_script, first):
    write_script(f"{first}\nraise SystemExit(int(input()))")
    shell.type("set -b; ")
    shell.run(" &\n")
    shell.expect("Stopped")
    shell.expect("script.py")
    shell.type("fg\n")
    shell.expect("script.py")
    shell.type("5\n")
    assert shell.status() == 5


def test_pdb_steps_and_is_interrupted(shell, write_script):
    write_script("""
        import time
        def main():
            answer = 6
            breakpoint()
            answer *= 7
            print("looping", flush=True)
            while True: time.sleep(0.01)
        main()
    """)
    shell.run()
    for command in ("until 7", "p answer", "where", "continue"):
        shown = shell.expect("(Pdb) ")
        assert ("\n42" in shown) == (command == "where")
        assert "scaleprof/" not in shown
        shell.type(f"{command}\n")
    shell.expect("looping")
    shell.type("\x03")
    shell.expect("Program interrupted")
    shell.expect("(Pdb) ")
    shell.type("import os; os._exit(3)\n")
    assert shell.status() == 3

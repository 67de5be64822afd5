"""A real shell in a pseudo-terminal, checked against the transcripts that a page shows."""

import contextlib
import os
import re
import select
import signal
import subprocess
import termios

from tests.servers.process import with_descendants
from tests.waiting import until

PROMPT = "$ "

# What differs between two runs. A transcript and the screen are compared with these blanked out.
VARYING = {
    "ID": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "TIME": r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d([.,]\d+)?Z?",
    "DURATION": r"\b\d+(\.\d+)? ?(ms|s)\b",
    "SCHEMA": r"\(version \d+\)",
    "DATABASE": r"(sqlite|postgresql)\S*://\S+",
    "BROKER": r"amqp://\S+",
    "FOLDER": r"\S*/(?=\w+\.py:)",
    "CONSOLE": r"http://127\.0\.0\.1:\d+/",
    "JOB": r"^\[1\] \d+$",
}


def comparable(text):
    for name, pattern in VARYING.items():
        text = re.sub(pattern, name, text, flags=re.MULTILINE)
    return re.sub(r"[ ]+", " ", text)  # a table's columns are as wide as its values


def pattern_for(lines):
    """`...` stands for any lines. Blank lines do not count."""
    parts = [
        r"(?:.*\n)*?" if line == "..." else re.escape(comparable(line).rstrip()) + r" *\n+"
        for line in lines
        if line.strip()
    ]
    return re.compile(r"\n*" + "".join(parts))


class Terminal:
    def __init__(self, folder, environment):
        self._pty, shell_side = os.openpty()
        termios.tcsetwinsize(shell_side, (50, 200))
        self._shell = subprocess.Popen(
            ["bash", "--norc", "--noprofile", "--noediting", "-i"],
            cwd=folder,
            env=environment | {"PS1": PROMPT, "TERM": "dumb", "HISTFILE": os.devnull, "LC_ALL": "C.UTF-8"},
            preexec_fn=lambda: os.login_tty(shell_side),  # so that Ctrl+C reaches the running command
        )
        os.close(shell_side)
        self.screen = ""
        self._checked = 0

    def follow(self, transcript):
        """Type what follows each prompt, press Ctrl+C at `^C`, and require every other line on the screen."""
        expected = []
        for line in transcript.splitlines():
            if line.startswith(PROMPT):
                self._expect(expected, then_prompt=True)
                os.write(self._pty, line.removeprefix(PROMPT).encode() + b"\n")
                expected = [line]
            elif line.startswith("^C"):
                self._expect(expected)
                os.write(self._pty, b"\x03")
                expected = ["...", line] if expected[-1:] == ["..."] else [line]
            else:
                expected.append(line)
        self._expect(expected)

    def _expect(self, lines, then_prompt=False):
        pattern = pattern_for(lines)

        def shown():
            unchecked = self._read()[self._checked :]
            found = pattern.match(unchecked)
            return found if found and (not then_prompt or unchecked[found.end() :] == PROMPT) else None

        def difference():
            return "\n".join(["the page shows", *lines, "but the terminal has", self.screen[-3000:]])

        self._checked += until(shown, timeout=30, message=difference).end()

    def _read(self):
        while select.select([self._pty], [], [], 0)[0]:
            self.screen += os.read(self._pty, 1 << 16).decode().replace("\r", "")
        return comparable(self.screen.replace("^C", "^C\n"))  # the page gives the key a line of its own

    def close(self):
        for process in with_descendants(self._shell.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self._shell.wait()
        os.close(self._pty)

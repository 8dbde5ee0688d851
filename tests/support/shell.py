"""Runs tqctl as a script would, or as a person would."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time

COMMAND = [sys.executable, "-m", "tqctl"]


def tqctl(*arguments, code=0, stdin="", env=None, prefix=()):
    """`prefix` is what runs a command on another host."""
    command = [*prefix, *COMMAND, *map(str, arguments)]
    env = os.environ | (env or {})
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=env, timeout=150)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def result(*arguments, **options):
    return json.loads(tqctl(*arguments, "-o", "json", **options).stdout)


def error(*arguments, code, **options):
    """The cause, once it is checked that it came with a remedy and nothing else."""
    done = tqctl(*arguments, code=code, **options)
    cause, remedy = done.stderr.splitlines()
    assert cause.startswith("Error: ") and remedy and not done.stdout
    return cause


def words(output):
    """Without the line breaks and padding of a table."""
    return " ".join(output.split())


class Terminal:
    def __init__(self, *arguments, columns=80, lines=24):
        self.master, self.slave = pty.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        env = os.environ | {"TERM": "xterm", "COLUMNS": str(columns), "LINES": str(lines)}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process, self.raw = subprocess.Popen([*COMMAND, *arguments], env=env, **ends), b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.raw.decode(errors="replace"))

    def _read_until(self, condition):
        deadline = time.monotonic() + 30
        while (ready := select.select([self.master], [], [], 0.05)[0]) or not condition():
            assert time.monotonic() < deadline, self.text
            if ready:
                self.raw += os.read(self.master, 1 << 16)

    def expect(self, pattern):
        self._read_until(lambda: re.search(pattern, self.text))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def wait(self):
        self._read_until(lambda: self.process.poll() is not None)
        return self.process.returncode

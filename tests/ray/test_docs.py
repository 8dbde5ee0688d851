"""Every Python example in the README and the manual runs as it is printed, or is an excerpt of a tested program."""

import ast
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]

# The pages whose Python is quoted from a program. On every other page, each block is a whole program.
QUOTED_PROGRAMS = {"docs/tutorial.md": "scripts/examples/grpo.py"}

# This page's program imports verl, so tests/verl/test_manual.py runs it in verl's environment.
VERL_PAGE = "docs/verl.md"

RAY_HEAD = """
import sys, ray
head = ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
print(head.address_info["address"], flush=True)
sys.stdin.read()
"""


class Block(NamedTuple):
    page: str
    line: int
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def python_blocks():
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        text = path.read_text()
        for match in re.finditer(r"^ *```(?:python|py)\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, match.start()) + 1
            yield Block(str(path.relative_to(ROOT)), line, textwrap.dedent(match[1]))


PROGRAMS = [block for block in python_blocks() if block.page not in (*QUOTED_PROGRAMS, VERL_PAGE)]
EXCERPTS = [block for block in python_blocks() if block.page in QUOTED_PROGRAMS]


@pytest.fixture(scope="module")
def ray_settings(testnet):
    """The environment variables that lead a program to the one Ray that all the examples share."""
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        settings = {"RAY_TMPDIR": folder}
        command = [sys.executable, "-c", RAY_HEAD]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | settings, text=True, **pipes) as head:
            yield settings | {"RAY_ADDRESS": head.stdout.readline().strip()}


def promised_output(code):
    """What the comments after `print` calls show. A comment counts if it is a value rather than prose."""
    for comment in re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE):
        try:
            ast.parse(comment)
        except SyntaxError:
            continue
        yield comment


def statements(code):
    """The lines without their indentation. A context reads the same alone as among others in one `with`."""
    return [line.strip().removeprefix("with ").rstrip(",:") for line in code.splitlines()]


def test_the_examples_are_found():
    assert {"README.md", "docs/python.md"} <= {block.page for block in PROGRAMS}
    assert {block.page for block in EXCERPTS} == set(QUOTED_PROGRAMS)


@pytest.mark.parametrize("block", PROGRAMS, ids=str)
def test_an_example_runs_and_prints_what_it_says(block, ray_settings, tmp_path):
    program = tmp_path / "example.py"
    program.write_text(block.code)
    done = subprocess.run(
        [sys.executable, program],
        cwd=tmp_path,
        env=os.environ | ray_settings,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for line in promised_output(block.code):
        assert line in done.stdout.splitlines(), done.stdout


@pytest.mark.parametrize("block", EXCERPTS, ids=str)
def test_an_excerpt_has_lines_of_its_program_in_their_order(block):
    program = QUOTED_PROGRAMS[block.page]
    remaining = statements((ROOT / program).read_text())
    for line in statements(block.code):
        if line in ("", "..."):
            continue
        assert line in remaining, f"{program} lacks this line, or has it earlier: {line}"
        remaining = remaining[remaining.index(line) + 1 :]

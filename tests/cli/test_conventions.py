"""What holds for every command."""

import importlib
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from support.shell import COMMAND, Terminal, error, result, tqctl

import transfer_queue as tq
from tqctl.commands import COMMANDS

HOSTILE = "[bold]x[/] :smile: \x1b]0;title\x07\x1b[31m\u202e\x9b"


def test_the_output_format_may_come_before_or_after_any_name(store):
    forms = ["-o json inspect partition", "inspect -o json partition", "inspect partition --output json"]
    assert [json.loads(tqctl(*form.split()).stdout) for form in forms] == [{"partitions": []}] * 3


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("status --name other", 3, "no deployment named 'other'"),
        ("status --address nonsense", 2, "HOST:PORT"),
        ("down --name=", 2, "'--name': it is empty"),
        ("statsu", 2, "statsu"),
        ("get", 2, "PARTITION"),
        ("get p --limit -1", 2, "--limit"),
        ("get absent", 4, "'absent' not found"),
        ("inspect partition absent", 4, "'absent' not found"),
        ("put p", 2, "--synthetic"),
        ("put p absent.csv", 4, "absent.csv"),
        ("logs unit-9", 4, "unit-9"),
        ("checkpoint show absent", 4, "absent"),
        ("up metrics.enabld=true", 2, "did you mean metrics.enabled"),
        ("up metrics", 2, "not a setting"),
    ],
)
def test_an_error_is_a_cause_a_remedy_and_an_exit_code(store, arguments, code, cause):
    assert cause in error(*arguments.split(), code=code)


def test_a_traceback_needs_debug():
    assert "Traceback" in tqctl("status", "--debug", code=3).stderr


def test_the_name_comes_from_the_option_before_the_environment(store):
    assert "'other'" in error("status", code=3, env={"TQCTL_NAME": "other"})
    assert result("status", "--name", "default", env={"TQCTL_NAME": "other"})["healthy"]


@pytest.mark.parametrize("arguments", ["--help", "status", "inspect partition p", "inspect sample p k", "why"])
def test_looking_imports_neither_torch_nor_ray(store, arguments):
    tq.kv_put("k", "p", {"x": torch.ones(3), "half": torch.ones(3, dtype=torch.bfloat16)})
    trace = tqctl(*arguments.split(), env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "typer" in imported and not imported & {"torch", "ray", "tensordict"}


def test_stored_text_stays_text_and_tables_fit_80_columns(store, client):
    name = HOSTILE + "long" * 30
    tq.kv_put(name, name, {name: HOSTILE, "ids": torch.arange(500)}, tag={name: HOSTILE})
    tqctl("get", name, "--task", name)
    client.reset_consumption(name)
    views = [["get", name], ["inspect", "partition"], ["inspect", "partition", name], ["inspect", "sample", name, name]]
    for arguments in [*views, ["top", "-n", "1"], ["clear", name, "--dry-run"]]:
        shown = tqctl(*arguments, env={"FORCE_COLOR": "1", "COLUMNS": "200"}).stdout
        assert "[bold]x[/]" in shown and ":smile:" in shown
        assert all(line.isprintable() and len(line) <= 80 for line in shown.splitlines()), shown
    with Terminal("get", name) as terminal:
        assert terminal.wait() == 0 and b"\x07" not in terminal.raw and r"\x1b]0;title" in terminal.text
    assert result("get", name)["rows"][0]["fields"][name] == HOSTILE


def test_a_closed_pipe_is_silent_and_consumes_nothing(store):
    tqctl("put", "p", "--synthetic", 200)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "get", "p", "--task", "t", "-o", "json"], **pipes) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() != 0
    assert store.admin.partition("p").tasks["t"].consumed == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_put_leaves_nothing(store, number):
    with Terminal("put", "p", "--synthetic", "100000000") as terminal:
        terminal.expect("Loading.* 0%")
        terminal.process.send_signal(number)
        assert terminal.wait() == 130 and "Traceback" not in terminal.text
    assert store.admin.partitions() == []


def test_the_shell_completes_commands_and_partitions(store):
    tq.kv_put("k", "train", {"x": 1})

    def complete(line):
        env = {"_TQCTL_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return tqctl(env=env).stdout.split()

    assert complete("tqctl insp") == ["inspect"]
    assert complete("tqctl get tr") == ["train"]


def test_the_installed_script_is_the_same_program():
    script = os.path.join(os.path.dirname(sys.executable), "tqctl")
    assert subprocess.check_output([script, "--version"], text=True) == f"tqctl {tq.__version__}\n"


def modules_imported_by(*arguments, env=None):
    program = (
        "import atexit, sys, tqctl.app; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); tqctl.app.main()"
    )
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, check=True)
    return set(done.stderr.split())


@pytest.mark.parametrize(("arguments", "loaded"), [("--help", []), ("inspect --help", []), ("status", ["status"])])
def test_only_the_command_that_runs_is_imported(store, arguments, loaded):
    modules = modules_imported_by(*arguments.split())
    assert [name.rpartition(".")[2] for name in modules if name.startswith("tqctl.commands.")] == loaded
    assert not modules & {"numpy", "omegaconf", "psutil"}


@pytest.mark.parametrize("name", ["put", "get", "inspect sample", "up", "checkpoint save"])
def test_completion_imports_no_slow_library(store, name):
    line = f"tqctl {name} t"
    env = {"_TQCTL_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    modules = modules_imported_by(env=env)
    assert any(name.startswith("tqctl.commands.") for name in modules)
    assert not modules & {"numpy", "omegaconf", "rich.console", "ray", "torch"}


def test_the_listed_summaries_are_the_commands_own():
    for name, command in COMMANDS.items():
        module = importlib.import_module(f"tqctl.commands.{command.module}")
        assert getattr(module, name.split()[-1]).__doc__.splitlines()[0] == command.summary

"""A file for each command, and the table of them from which `tqctl.app` builds the command line.

A command is a function whose parameters are its arguments and options, and whose docstring is its help. It gets a
result, and hands that to `printer.show` with a view. The result is the JSON output, and the view draws the table.

A command's file is imported only to run that command, to show its help or to complete its arguments. Completion must
be quick, so what needs numpy, pyarrow, OmegaConf or Ray is imported by the branch that uses it.
"""

from typing import NamedTuple


class Command(NamedTuple):
    """Where a command is, and the first line of its docstring, which `--help` lists without importing it."""

    module: str  # in this package; its function is named as the command's last word is
    summary: str


COMMANDS = {
    "up": Command("up", "Start a deployment, and a local Ray if none is running."),
    "down": Command("down", "End the deployment, and Ray if `up` started it."),
    "status": Command("status", "Show the health of the controller and each unit."),
    "ls": Command("ls", "List the deployments."),
    "put": Command("put", "Load files, or made-up rows, into a partition."),
    "get": Command("get", "Show or export rows."),
    "clear": Command("clear", "Remove rows, or a whole partition."),
    "why": Command("why", "Say who is waiting, for how long, and for what."),
    "top": Command("top", "Watch rates, latency, backlogs and memory, live."),
    "doctor": Command("doctor", "Check the installation and the deployment, and say what to do."),
    "logs": Command("logs", "Show the logs of the controller and the units."),
    "scale": Command("resize", "Set the number of units, while serving."),
    "drain": Command("resize", "Move the rows off a unit or a host, then end its units."),
    "bench": Command("bench", "Time a put and a get through Ray and through the store."),
    "inspect partition": Command("inspect_partition", "List the partitions, or show one's fields, tasks and tags."),
    "inspect sample": Command("inspect_sample", "Show one row's fields and tag, and who has consumed it."),
    "inspect units": Command("inspect_units", "Show each unit's memory and disk."),
    "inspect controller": Command(
        "inspect_controller", "Show the controller, and what it has served since it started."
    ),
    "inspect config": Command("inspect_config", "Show the settings that the deployment started with."),
    "checkpoint save": Command("checkpoint", "Save one instant's state, while the store goes on serving."),
    "checkpoint load": Command("checkpoint", "Replace the store's contents with a checkpoint's."),
    "checkpoint show": Command("checkpoint", "Say what a checkpoint holds. Needs no deployment."),
}

# The first words of the commands that have two, each with its help.
GROUPS = {
    "inspect": "Look at a partition, a row, the actors or the settings.",
    "checkpoint": "Save the store to a folder, or load it from one.",
}

"""The `console` blocks of the manual: each command after a `$`, and what it prints."""

import re
import shlex
from pathlib import Path

from tests.ops.commands import kvpool


def page(name):
    return (Path(__file__).parents[2] / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def examples(block):
    """Each command, with the output that is shown for it."""
    return re.findall(r"^\$ (.*)\n((?:[^$\n].*\n)*)", block, re.M)


def assert_shown(printed, shown):
    """`...` stands for any text, and the width of a gap does not matter."""
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
    assert re.fullmatch(pattern, " ".join(printed.split())), f"It printed\n{printed}\nand not\n{shown}"


def run_examples(block, *options):
    """Runs a block of `kvpool` commands in this process."""
    assert examples(block)
    for command, shown in examples(block):
        assert_shown(kvpool(*shlex.split(command)[1:], *options).out, shown)

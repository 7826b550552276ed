"""Runs `kvpool` commands."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import pytest

from kvpool.cli import main

WITHOUT_TORCH = [
    sys.executable,
    "-P",
    "-c",
    "import sys; sys.modules.update(torch=None, vllm=None); from kvpool.cli import main; main()",
]
"""`kvpool` as in an image that has only the pool."""


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def kvpool(*arguments, code=0):
    """In this process, which saves an import of torch. Asserts the exit code."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["kvpool", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    result = Result(ending.value.code or 0, out.getvalue(), err.getvalue())
    assert result.code == code, result
    return result


def config_file(directory, **settings):
    """With a deadline that a busy machine meets."""
    file = directory / "settings.yaml"
    file.write_text(json.dumps({"timeout": 30} | settings, default=str))
    return file

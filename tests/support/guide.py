"""Follows a page of the manual as its reader would, and checks what the commands print.

    with Reader("guides/upgrade.md", tmp_path, MODEL=checkpoint("llama")) as reader:
        reader.follow("Upgrade kvpool")

| Block in the page                 | What the reader does                                 |
|-----------------------------------|------------------------------------------------------|
| `yaml` that begins `# NAME.yaml`  | Saves it under that name.                            |
| `bash` or `sh`                    | Runs it in bash. What it exports stays set.          |
| `text`, right after commands      | Compares it with what they printed, by `assert_shows`. |

`vllm serve` and `kvpool serve` keep running, as in a terminal of their own. An engine replaces the one that
had its port. `pip` does nothing, since tests/test_wheel.py covers the installation.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.harness import Server
from tests.support.machines import Command
from tests.support.process import PATIENCE, ROOT, tracebacks, wait_until
from tests.support.servers import private_network

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
SERVER = re.compile(r"^((?:\w+=\S+ )*(?:vllm|kvpool) serve(?:'[^']*'|\\\n|[^\n])*)", re.M)
PRELUDE = """
set -e -o pipefail
trap 'env -0 > "$READER/environment"' EXIT
pip() { :; }
curl() { command curl --noproxy '*' "$@" | tee -a "$READER/answers"; }
"""
PATIENT = dict.fromkeys(("timeout", "lookup_timeout", "handover_timeout"), 30) | {"decline_slow_hits": False}
"""With these settings, a hit does not depend on how busy the machine is."""

NUMBER = r"\d+(?:[.,:-]\d+)*"
VARYING = {
    r"(?<![\w:/])/[\w./-]*\w": r"\S+",  # A path.
    r"\b[0-9a-f]{12,}\b": r"[0-9a-f]+",  # An id.
    rf"{NUMBER} (?:[KMGT]?i?B|ms|s|min|h)\b": rf"{NUMBER} \w+",  # A size or a time.
    r"0(?:\.0+)?(?![.,:-]?\d)": r"0(?:\.0+)?(?![.,:-]?\d)",  # Zero, or a miss could pass for a hit.
    NUMBER: rf"(?=[\d.,:-]*[1-9]){NUMBER}",
}
"""What a page may show, and what may be printed in its place. The first that fits counts."""


def blocks(page, heading=None):
    """Returns the language, the content and the shown output of each block in a page, or in one section."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        section = re.search(rf"^## {re.escape(heading)}\n(.*?)(?=^## |\Z)", text, re.M | re.S)
        assert section, f"{page} has no section {heading!r}"
        text = section[1]
    return BLOCK.findall(text)


def assert_shows(shown, printed):
    """Every line that is shown must be printed, in that order. `...` stands for any text. Paths, ids,
    spacing and numbers may vary, but a count is zero only where the page shows zero."""
    rest = " ".join(printed.split())
    for piece in re.split(r"\n|\.\.\.", shown):
        found = re.search(_pattern_of(" ".join(piece.split())), rest)
        assert found, f"The page shows {piece!r}, but the commands printed:\n{printed[-6000:]}"
        rest = rest[found.end() :]


def _pattern_of(text):
    def translate(match):
        return list(VARYING.values())[match.lastindex - 1] if match.lastindex else re.escape(match[0])

    return re.sub("|".join([*(f"({each})" for each in VARYING), "."]), translate, text)


class Reader(contextlib.ExitStack):
    """Works in `directory` and in a private network. Each of `models` names a link there to a checkpoint.
    `replace` maps text of the page's files and commands to what the test uses in its place."""

    def __init__(self, page, directory, replace=(), **models):
        super().__init__()
        self.page, self._directory, self.replace = page, directory, dict(replace)
        for name, checkpoint in models.items():
            (directory / name).symlink_to(checkpoint)
        self.env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.env |= {"READER": str(directory), "VLLM_SERVER_DEV_MODE": "0"}
        self.engines = {}
        """The engine that runs on each port."""

    def __enter__(self):
        assert self.enter_context(private_network()), "A page's fixed ports need a private network."
        self.enter_context(contextlib.chdir(self._directory))
        return self

    @property
    def answers(self):
        """The text of each completion that `curl` has received."""
        found = re.findall(r'"text":("(?:[^"\\]|\\.)*")', (self._directory / "answers").read_text())
        return [json.loads(each).strip() for each in found]

    def follow(self, heading=None):
        """Follows one section, or the whole page. Returns what the last commands printed."""
        found, printed = blocks(self.page, heading), ""
        assert found, f"{self.page} has nothing to follow under {heading!r}"
        for language, content, shown in found:
            for old, new in self.replace.items():
                content = content.replace(old, new)
            if language == "yaml" and (name := re.match(r"# (\S+\.yaml)\n", content)):
                Path(name[1]).write_text(content)
            elif language in ("bash", "sh"):
                assert_shows(shown, printed := self.run(content))
        assert [tracebacks(engine.log) for engine in self.engines.values()] == [[]] * len(self.engines)
        return printed

    def run(self, commands):
        """Returns what the commands print. For a server, that is its log until it is ready."""
        parts = filter(str.strip, SERVER.split(commands))
        return "".join(self._start(part) if SERVER.match(part) else self._run_script(part) for part in parts)

    def _run_script(self, script):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(
            ["bash", "-c", PRELUDE + script], env=self.env, text=True, timeout=PATIENCE, **pipes
        )
        assert result.returncode == 0, f"{script}\n{result.stdout}"
        exported = (self._directory / "environment").read_text()
        self.env = dict(each.split("=", 1) for each in exported.split("\0") if each)
        # A person takes long enough over the next command for the saves to end.
        held = "vllm:kvpool_held_blocks"
        wait_until(lambda: not any(each.metric(held) for each in self.engines.values()), "the saves")
        return result.stdout

    def _start(self, line):
        words, env = shlex.split(line.replace("\\\n", ""), comments=True), dict(self.env)
        while "=" in words[0]:
            env.update([words.pop(0).split("=", 1)])
        if words[0] == "vllm":
            return self._start_engine(words[2], words[3:], env)
        server = Command(words, env, self._directory / "node-server.log")
        self.callback(server.kill)
        return server.wait_for(" serves ").log

    def _start_engine(self, model, flags, env):
        at = flags.index("--kv-transfer-config") + 1
        config = json.loads(flags[at])
        config["kv_connector_extra_config"] = PATIENT | config.get("kv_connector_extra_config", {})
        flags[at] = json.dumps(config)
        port = flags[flags.index("--port") + 1] if "--port" in flags else "8000"
        if port in self.engines:
            self.engines[port].close()
        changed = dict(env.items() - os.environ.items())
        engine = self.engines[port] = Server(Path(model), "--port", port, *flags, env=changed, wait=False)
        self.callback(engine.kill)
        engine.url = f"http://127.0.0.1:{port}"
        return engine.ready().log

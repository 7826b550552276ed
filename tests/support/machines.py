"""A machine of a cluster, on which `kvpool` commands run as a user would type them.

with Machine(host, local={"memory": "64MiB"}) as machine:
    server = machine.start("serve", "--join", "10.0.0.1")
    server.wait_for("lends"); machine.run("status"); server.stop()
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from kvpool.testing import eventually
from tests.support.node_server import KVPOOL
from tests.support.servers import LOOPBACK, PATIENCE


class Command:
    """A command that stays in the foreground."""

    def __init__(self, arguments, env, log):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                arguments, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file, process_group=0
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, times=1):
        eventually(lambda: self.log.count(text) >= times or self.process.poll() is not None, PATIENCE)
        assert self.log.count(text) >= times, self.log
        return self

    def stop(self, number=signal.SIGTERM):
        """Signals its process group, as a terminal does, and expects a clean end."""
        os.killpg(self.process.pid, number)
        assert self.process.wait(PATIENCE) == 0 and "Traceback" not in self.log, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


class Machine(contextlib.ExitStack):
    """A host with a runtime directory of its own. `settings` go in a file that `KVPOOL_CONFIG` names."""

    def __init__(self, host=LOOPBACK, command=KVPOOL, **settings):
        super().__init__()
        self.host, self._command, self._commands = host, command, []
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="kvpool-")))
        self.socket = self.directory / "kvpool" / "node.sock"
        (file := self.directory / "settings.yaml").write_text(json.dumps(settings, default=str))
        self.env = {"XDG_RUNTIME_DIR": str(self.directory), "KVPOOL_CONFIG": str(file)}

    def start(self, *arguments):
        log = self.directory / f"{len(self._commands)}.log"
        command = Command(self.host.command(*self._command, *arguments), os.environ | self.env, log)
        self._commands.append(command)
        self.callback(command.kill)
        return command

    def run(self, *arguments, code=0):
        """Returns all that a command printed, and asserts its exit status."""
        command = self.start(*arguments)
        assert command.process.wait(PATIENCE) == code and "Traceback" not in command.log, command.log
        return command.log

    def __exit__(self, kind, *rest):
        for command in self._commands if kind else ():
            print(f"--- {self.host.address}: {command.process.args[-4:]} ---\n{command.log[-5000:]}")
        return super().__exit__(kind, *rest)

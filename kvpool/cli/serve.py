"""`kvpool serve`, `kvpool reload` and `kvpool stop`."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from kvpool.cli.options import AsJson, ConfigFile, Server, reach_pool
from kvpool.cli.output import working
from kvpool.config import Settings, load_settings
from kvpool.config.values import parse_size
from kvpool.errors import ConfigError
from kvpool.server import membership
from kvpool.server.changes import ReloadReport
from kvpool.server.launch import LOG_FORMAT, stop_command
from kvpool.tools import cluster
from kvpool.tools.node_server import reload_server, run_server, stop_server

Socket = Annotated[Path | None, typer.Option(help="The node server's socket, in place of local.socket.")]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The pool's size on this node, in place of local.memory.")
]
Join = Annotated[
    str | None,
    typer.Option(metavar="HOST[:PORT]", help="Lend memory to this master's cluster, and use it as a tier."),
]
Lend = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The memory that --join lends, besides the pool. Default: up to the pool's size."
    ),
]
Leave = Annotated[
    bool, typer.Option("--leave", help="Also leave the cluster, so that engines may start a server again.")
]


def serve(
    file: ConfigFile = None,
    socket: Socket = None,
    memory: Memory = None,
    join: Join = None,
    lend: Lend = None,
) -> None:
    """Run the node server in the foreground. SIGTERM or Ctrl-C ends it as `kvpool stop` does."""
    settings = _settings(file, socket=socket, memory=memory)
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT, force=True)
    if join is not None:
        run_server(*cluster.join(settings, join, _lent_bytes(lend)))
    if lend is not None:
        raise ConfigError("--lend needs --join HOST, which names the cluster to lend to.")
    run_server(settings)


def reload(
    file: ConfigFile = None, socket: Socket = None, as_json: AsJson = False, server: Server = None
) -> None:
    """Apply the settings file to the running node server, and keep what still fits. SIGHUP does the same."""
    with working("Applying the settings"):
        if server is None:
            source = (settings := _settings(file, socket=socket)).source
            content = source.from_file if source.path else None
            report = reload_server(settings.section("local").socket, source.path, content)
        else:
            from kvpool.admin.operations import ReloadSettings  # A server starts faster without it.

            with reach_pool(file, server) as pool:
                report = pool.run(ReloadSettings())
    print(json.dumps(report) if as_json else "\n".join(ReloadReport(**report).sentences()))


def stop(
    file: ConfigFile = None, socket: Socket = None, leave: Leave = False, as_json: AsJson = False
) -> None:
    """Write what is only in memory to the lower tiers, and end the node server."""
    settings = _settings(file, socket=socket)
    local = settings.section("local")
    path, pid = local.socket, stop_server(settings)
    joined = membership.read(path)
    if joined and leave:
        membership.write(path, None)
    if as_json:
        print(json.dumps({"stopped": pid is not None, "pid": pid, "socket": str(path)}))
        return
    print(
        f"Stopped the node server at {path} (pid {pid})." if pid else f"No node server is running at {path}."
    )
    if joined and leave:
        print(f"This node has left the cluster at {joined.master}.")
    elif joined:
        print(f"Engines have no pool until `{joined.command}`, or `{stop_command(local)} --leave`.")


def _settings(file: Path | None, **local: object) -> Settings:
    given = {key: value for key, value in local.items() if value is not None}
    return load_settings(file, {"local": given} if given else {})


def _lent_bytes(text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ValueError as error:
        raise ConfigError(f"--lend: {error}.") from None

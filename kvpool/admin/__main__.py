"""The process that serves the admin API. `kvpool.server.admin_process` starts it, and people do not."""

import json
import logging
import socket
import sys
import threading

import uvicorn

from kvpool.admin.app import AdminState, make_app
from kvpool.config.loading import settings_from
from kvpool.config.source import SettingsSource
from kvpool.server.launch import LOG_FORMAT

_MAX_CONNECTIONS = 256
_FINISH_SECONDS = 10


def _parse(line: str) -> AdminState:
    given = json.loads(line)
    return AdminState(settings_from(SettingsSource(**given["source"])), given["token"])


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT)
    logging.getLogger("kvpool.admin").setLevel(logging.INFO)
    state = _parse(sys.stdin.readline())
    admin = state.settings.section("local").admin
    config = uvicorn.Config(
        make_app(lambda: state),
        ssl_certfile=admin.cert_file,
        ssl_keyfile=admin.key_file,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=_FINISH_SECONDS,
        log_config=None,
        proxy_headers=False,
        lifespan="off",
        ws="none",
    )
    server = uvicorn.Server(config)

    def follow_the_server() -> None:
        nonlocal state
        try:
            for line in sys.stdin:
                state = _parse(line)
        finally:
            server.should_exit = True

    threading.Thread(target=follow_the_server, daemon=True).start()
    server.run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()

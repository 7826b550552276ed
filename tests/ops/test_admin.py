"""The admin API of a real node server, over HTTP and through the commands."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from kvpool.admin.operations import OPERATIONS
from kvpool.admin.protocol import MAX_BODY_BYTES
from kvpool.config import Settings
from kvpool.errors import ConfigError
from kvpool.keys import tenant_id
from kvpool.testing import eventually
from tests.ops.commands import kvpool
from tests.ops.examples import assert_shown, blocks, examples, page
from tests.ops.test_prompts import Model, ids
from tests.support import traffic
from tests.support.node_server import node_server
from tests.support.servers import free_port

pytestmark = pytest.mark.slow
PAGE = page("reference/admin-api.md")
CURSOR = {"log": "0", "position": 0, "unreported": 0}


class Api:
    """A server that has turned the API on as the manual says, while it ran."""

    def __init__(self, server, directory):
        self.server, self.directory, self.port = server, directory, free_port()
        self.url, self.store = f"http://127.0.0.1:{self.port}", server.open()
        assert not psutil.Process(server.pid).net_connections("tcp"), "it is off by default"
        self.shell(blocks(PAGE, "bash")[0])
        admin = yaml.safe_load(blocks(PAGE, "yaml")[0])["local"]["admin"]
        self.token_file = directory / admin["token_file"].removeprefix("~/")
        self.configure(admin={"port": self.port, "token_file": str(self.token_file)})

    @property
    def token(self):
        return self.token_file.read_text().strip()

    def write(self, **local):
        self.server.settings["local"] |= local
        self.server.config.write_text(json.dumps(self.server.settings))

    def configure(self, **local):
        self.write(**local)
        return kvpool("reload", "-c", self.server.config, "--json").json

    def shell(self, script):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        script = script.replace("localhost:9411", f"127.0.0.1:{self.port}")
        env = {"PATH": path, "HOME": str(self.directory)}
        return subprocess.check_output(["bash", "-ec", script], cwd=self.directory, env=env, text=True)

    def post(self, path, token=None, **options):
        headers = {"Authorization": f"Bearer {self.token}"} if token is None else token
        return httpx.post(f"{self.url}/v1/{path}", headers=headers, timeout=60, **options)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with node_server("8MiB", timeout=30) as server:
        yield Api(server, tmp_path_factory.mktemp("admin"))
        [child] = psutil.Process(server.pid).children()
        server.kill()
        eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.fixture
def api(started, monkeypatch):
    monkeypatch.setenv("KVPOOL_ADMIN_TOKEN", started.token)
    yield started
    log = started.server.log.read_text()
    assert "Traceback" not in log and started.token not in log and "acme" not in log


def test_every_route_refuses_a_missing_or_wrong_token(api):
    model, tokens = Model(api.store), ids(128)
    model.save(tokens)
    wrong = [api.token[:-1], api.token + "0", api.token.upper(), "é"]
    headers = [{}, {"Authorization": "Bearer"}, {"Authorization": f"Basic {api.token}"}]
    headers += [{"Authorization": f"Bearer {each}".encode("latin-1")} for each in wrong]
    with httpx.Client(base_url=api.url, timeout=60) as client:
        for path in [*(f"/v1/{kind.path}" for kind in OPERATIONS), "/openapi.json", "/"]:
            for each in headers:
                assert client.post(path, headers=each, json={"all": True}).status_code == 401
    assert model.chunks(tokens) == "xx"


def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_so(api):
    with socket.create_connection(("127.0.0.1", api.port), 60) as raw:
        head = f"POST /v1/pin HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api.token}\r\n"
        raw.sendall(f"{head}Content-Length: {2**40}\r\n\r\n".encode())
        assert raw.recv(100).startswith(b"HTTP/1.1 413")
    answer = api.post("lookup", content=(b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1)))
    assert answer.status_code == 413 and "16 MiB" in answer.json()["error"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("clear", "", "exactly one"),
        ("clear", '{"tenant": ""}', "body.tenant"),
        ("clear", '{"tenant": null, "all": "no"}', "body.all"),
        ("clear", '{"all": true, "dryrun": true}', "body.dryrun"),
        ("clear?dry_run=true", '{"all": true}', "query string"),
        ("clear", '{"namespace": "\\ud800"}', ""),
        ("lookup", '{"tokens": [1, "acme"]}', "body.tokens.1"),
        ("lookup", '{"tokens": [1, -1]}', "not a token id"),
        ("lookup", '{"tokens": [1', "JSON"),
        ("lookup", "[" * 100_000, "body"),
        ("record", '{"secret": "0123456789abcdef", "cursor": {"x": 99999999999999999999999}}', "cursor"),
        *[
            ("record", json.dumps({"secret": "0123456789abcdef", "cursor": cursor}), "an earlier answer")
            for cursor in ({}, CURSOR | {"position": "1"}, CURSOR | {"log": "\ud800"})
        ],
        ("forget", json.dumps({"tokens": [1] * 128, "keep": 2**64}), "to keep must be"),
        ("pins", '{"tenant": ""}', "body.tenant"),
    ],
    ids=range(16),
)
def test_a_bad_body_gets_its_cause_and_changes_nothing(api, path, body, cause):
    model, tokens = Model(api.store), ids(128)
    model.save(tokens)
    answer = api.post(path, content=body)
    assert answer.status_code == 400 and cause in answer.json()["error"] and "acme" not in answer.text
    assert model.chunks(tokens) == "xx"


def test_a_get_does_not_ignore_a_body(api):
    headers = {"Authorization": f"Bearer {api.token}"}
    answer = httpx.request("GET", f"{api.url}/v1/pins", headers=headers, json={"tenant": "acme"}, timeout=60)
    assert answer.status_code == 400 and "with POST" in answer.json()["error"]


def test_a_route_with_a_slash_at_its_end_is_an_error(api):
    answer = api.post("clear/", json={"all": True})
    assert answer.status_code == 404 and "lists the routes" in answer.json()["error"]


def test_the_description_has_every_route_of_the_manual(api):
    described = httpx.get(f"{api.url}/openapi.json", headers={"Authorization": f"Bearer {api.token}"}).json()
    assert described["paths"].keys() == set(re.findall(r"`(/v1/[a-z/]+)`", PAGE))
    assert all(
        route["post"]["security"] and route["post"]["description"] for route in described["paths"].values()
    )
    assert described["components"]["schemas"]["PinPrompt"]["required"] == ["tokens"]


def test_the_commands_reach_it_without_any_settings(api, tmp_path):
    model, tokens, remote = Model(api.store), ids(300), ("--server", api.url)
    for salt in "acme", "zeta", "other":
        model.save(tokens, salt=salt)
    (file := tmp_path / "prompt.json").write_text(json.dumps(tokens))

    def run(command, salt):
        return kvpool(command, file, "--tenant", salt, "--json", *remote).json

    assert run("prefetch", "acme")["tokens"] == run("lookup", "acme")["tokens"] == 256
    pin = run("pin", "other")["id"]
    assert pin in kvpool("pin", "--list", *remote).out
    assert kvpool("unpin", "--id", pin, "--json", *remote).json["was_pinned"]
    assert not run("unpin", "other")["was_pinned"]
    assert "no model 'nope'" in kvpool("lookup", file, "--model", "nope", *remote, code=2).err
    assert tenant_id("acme").hex() in kvpool("status", "--internals", *remote).out

    commands, shown = zip(*examples("".join(blocks(PAGE, "console"))), strict=True)
    assert_shown(api.shell("; echo; ".join(commands)), "".join(shown))
    assert (run("lookup", "acme")["tokens"], run("lookup", "other")["tokens"]) == (0, 256)
    assert kvpool("forget", file, "--tenant", "other", "--keep", 64, "--json", *remote).json["tokens"] == 64

    api.write(memory="12MiB")
    assert kvpool("reload", "--json", *remote).json["applied"] == ["local.memory"]
    assert run("lookup", "other")["tokens"] == 64

    with traffic.recording(api.server, tmp_path / "trace.jsonl", *remote) as recorder:
        traffic.send(api.store, [traffic.report(traffic.model(), [1, 2, 3])])
        recorder.stop()
    assert len(json.loads((tmp_path / "trace.jsonl").read_text())["hash_ids"]) == 3


def test_a_command_names_what_keeps_it_from_the_server(api, monkeypatch):
    assert "did not answer" in kvpool("status", "--server", f"127.0.0.1:{free_port()}", code=1).err
    assert "is empty" in kvpool("clear", "--all", "--yes", "--server", "", code=2).err
    monkeypatch.setenv("KVPOOL_ADMIN_TOKEN", secrets.token_hex(16))
    assert "refused the token" in kvpool("status", "--server", api.url, code=2).err
    monkeypatch.delenv("KVPOOL_ADMIN_TOKEN")
    assert "needs a token" in kvpool("status", "--server", api.url, code=2).err
    kvpool("status", "--server", f"{api.url}/v1/", "-c", api.server.config)


def test_a_reload_that_is_refused_leaves_the_api_where_it_was(api):
    local = dict(api.server.settings["local"])
    api.write(admin=local["admin"] | {"port": free_port()}, memory="900TiB")
    assert api.post("reload").status_code == 400
    api.write(**local)
    assert [each.laddr.port for each in psutil.Process(api.server.pid).net_connections("tcp")] == [api.port]
    assert api.post("reload").json()["applied"] == []


def test_a_reload_rotates_the_token_and_turns_on_https_and_a_dead_process_comes_back(api, monkeypatch):
    old = {"Authorization": f"Bearer {api.token}"}
    api.token_file.write_bytes(secrets.token_hex(16).encode() + b"\r\n")
    assert api.configure()["applied"] == ["local.admin"]
    eventually(lambda: api.post("status", old).status_code == 401)
    psutil.Process(api.server.pid).children()[0].kill()
    assert api.post("status").status_code == 200

    api.shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=pool "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem 2>/dev/null"
    )
    files = {"cert_file": str(api.directory / "cert.pem"), "key_file": str(api.directory / "key.pem")}
    plain = api.server.settings["local"]["admin"]
    api.write(admin=plain | files | {"key_file": files["cert_file"]})
    assert "cert_file and key_file" in kvpool("reload", "-c", api.server.config, code=2).err
    api.configure(admin=plain | files)
    eventually(lambda: len(psutil.Process(api.server.pid).children()) == 1)
    secure = ("status", "-c", api.server.config, "--server", f"https://127.0.0.1:{api.port}")
    monkeypatch.delenv("KVPOOL_ADMIN_TOKEN")
    eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in kvpool(*secure, code=1).err)
    monkeypatch.setenv("SSL_CERT_FILE", files["cert_file"])
    assert kvpool(*secure, "--json").json["pid"] == api.server.pid


def test_the_api_needs_a_real_token_and_never_shows_it():
    with pytest.raises(ConfigError, match="needs either token_file or token"):
        Settings.of({"local": {"admin": {"port": 9411}}})
    settings = Settings.of({"local": {"admin": {"port": 9411, "token": "hunter2"}}})
    assert "hunter2" not in f"{settings.shown()} {settings.section('local')}"
    with pytest.raises(ConfigError, match="must have 16 to"):
        settings.section("local").admin.read_token()

"""No prompt, salt or password shows in a key, a log or an output, whether the store works or not."""

import json

import pytest
from valkey import Valkey as Client

from kvpool.namespace.registry import RECORD_BYTES
from tests.ops.commands import config_file, kvpool
from tests.ops.test_metrics import growth
from tests.support.harness import Server, check, prompt, wait_until
from tests.support.servers import Valkey

PASSWORD, SALT, SEED = "hunter2-sesame", "tenant-walrus", "918273645"
TOKENS = prompt(200)
TEXT = " ".join(f"w{token}" for token in TOKENS)
SECRETS = ["sesame", "walrus", SEED, TEXT[:15], str(TOKENS[:4])[1:-1]]


def said_by_commands(file, code):
    results = [kvpool("config", "-c", file)]
    for command in (["status"], ["explain"], ["doctor"], ["clear", "0" * 24, "--yes"]):
        results += [kvpool(*command, "-c", file, *flag, code=code) for flag in ([], ["--json"])]
    return "".join(result.out + result.err for result in results)


def leaked(*texts):
    return [line for text in texts for line in text.splitlines() if any(s in line for s in SECRETS)]


@pytest.mark.engine
def test_an_engine_on_a_store_that_works_is_damaged_and_dies(tmp_path, caplog):
    with Valkey("--requirepass", PASSWORD) as valkey:
        url = f"valkey://:{PASSWORD}@{valkey.address}"
        file = config_file(tmp_path, backend="valkey", valkey={"url": url}, lookup_timeout=30)
        extra = {"config": str(file), "decline_slow_hits": False}
        config = {"kv_connector": "KVPoolConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
        with Server(
            "llama", "--kv-transfer-config", json.dumps(config), env={"PYTHONHASHSEED": SEED}
        ) as server:
            check(server.generate(TEXT, cache_salt=SALT), 0, TOKENS)
            server.forget()
            check(server.generate(TEXT, cache_salt=SALT), 192, TOKENS)
            server.forget()
            with Client.from_url(url) as client:
                stored = {key: client.get(key) for key in client.scan_iter()}
                objects = [key for key, value in stored.items() if len(value) > 2 * RECORD_BYTES]
                assert 0 < len(objects) < len(stored)
                for key in objects:
                    client.setrange(key, 1000, b"damaged!")
            grown = growth(server, TOKENS, 0, cache_salt=SALT)
            assert grown["checksum_rejections_total"] == len(objects)
            assert (grown["missed_tokens_total[load_failed]"], grown["failures_total[load]"]) == (192, 1)
            said = said_by_commands(file, code=0)
            valkey.kill()
            assert growth(server, TOKENS, 0, cache_salt=SALT)["store_errors_total[exists]"] > 0
            wait_until(lambda: "The valkey store is unavailable" in server.log)
            said += said_by_commands(file, code=1) + server.get("/metrics")
    assert valkey.address in said and valkey.address in server.log
    assert leaked(said, server.log, caplog.text, *map(repr, stored.items())) == []


@pytest.mark.parametrize(
    "section",
    [
        {"url": f"valkey://:{PASSWORD}@ADDRESS"},
        {"url": f"valkey://ADDRESS?password={PASSWORD}"},
        {"url": "valkey://ADDRESS", "password": PASSWORD},
    ],
    ids=["url", "query", "setting"],
)
def test_a_wrong_password(tmp_path, caplog, section):
    with Valkey("--requirepass", "another") as valkey:
        section = section | {"url": section["url"].replace("ADDRESS", valkey.address)}
        said = said_by_commands(config_file(tmp_path, backend="valkey", valkey=section), code=1)
    assert "password" in said
    assert leaked(said, caplog.text) == []


@pytest.mark.parametrize(
    "text",
    [
        f"valkey: {{url: 'http://:{PASSWORD}@127.0.0.1'}}",
        f"valkey: {{url: 'valkey://:{PASSWORD}@127.0.0.1:port'}}",
        f"valkey: {{url: 'valkey://127.0.0.1', pasword: {PASSWORD}}}",
        f"valkey: {{url: 'valkey://127.0.0.1', password: [{PASSWORD}]}}",
        f"valkey: {{password: '{PASSWORD}}}",
        f"valkey: valkey://:{PASSWORD}@127.0.0.1",
    ],
    ids=["scheme", "port", "key", "type", "yaml", "no section"],
)
def test_a_password_in_bad_settings(tmp_path, caplog, text):
    (file := tmp_path / "kvpool.yaml").write_text(text)
    results = [kvpool(command, "-c", file, code=2) for command in ("config", "doctor")]
    assert leaked(caplog.text, *(result.out + result.err for result in results)) == []

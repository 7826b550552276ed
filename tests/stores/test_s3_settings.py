"""How the s3 store reads its settings, and finds what AWS's own tools would."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvpool.config import Settings
from kvpool.errors import ConfigError, StoreError
from kvpool.keys import KEY_FORMAT, make_chunk_keys, make_shard_suffix
from kvpool.store import Role, check_store
from kvpool_backends.s3.errors import explain
from kvpool_backends.s3.names import Link, Pack, chunk_of, entry_of, folder_of, make_packs, parent_of
from tests.stores.conftest import works
from tests.support.s3_servers import (
    ENVIRONMENT,
    KEY_ID,
    SECRET,
    WITHOUT_CREDENTIALS,
    Garage,
    Proxy,
    credentials,
)


def parsed(**section):
    return Settings.of({"backend": "s3", "s3": section}).section("s3")


@pytest.mark.parametrize(
    "typed, name, prefix",
    [
        ("kv-cache", "kv-cache", ""),
        (" S3://kv-cache/ ", "kv-cache", ""),
        ("s3://kv.cache/team=a//pool/", "kv.cache", "team=a/pool"),
        ("kv-cache/pool", "kv-cache", "pool"),
        ("arn:aws:s3:::kv-cache", "kv-cache", ""),
        (2026, "2026", ""),
    ],
)
def test_a_bucket_is_read_as_people_type_it(typed, name, prefix):
    assert (parsed(bucket=typed).bucket_name, parsed(bucket=typed).prefix) == (name, prefix)


@pytest.mark.parametrize(
    "section, remedy",
    [
        ({}, "needs s3.bucket"),
        ({"bucket": "s3://"}, "s3://NAME/PREFIX"),
        ({"bucket": "https://key:hunter2@host/kv"}, "goes in s3.endpoint"),
        ({"bucket": "kv/../other"}, "no part that is"),
        ({"bucket": "kv/a?b"}, "its prefix may have"),
        ({"bucket": "kv", "endpoint": "minio:9000"}, "https://HOST"),
        ({"bucket": "kv", "endpoint": "http://minio:99999"}, "https://HOST"),
        ({"bucket": "kv", "endpoint": "s3://kv"}, "goes in s3.bucket"),
        ({"bucket": "kv", "endpoint": "https://key:hunter2@host"}, "AWS_ACCESS_KEY_ID"),
        ({"bucket": "kv", "region": "US East (Ohio)"}, "such as eu-west-1"),
        ({"bucket": "kv", "capacity": 100}, "s3.capacity"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_remedy(section, remedy):
    with pytest.raises(ConfigError, match=remedy) as refusal:
        check_store(Settings.of({"backend": "s3", "s3": section}))
    assert "hunter2" not in str(refusal.value)


def test_the_stored_names_stay_as_they_are():
    chunks = make_chunk_keys(b"N" * 12, [b"a" * 14 + b"tenant", b"b" * 14 + b"tenant"])
    keys = [each + make_shard_suffix(100, shard=n, key_format=KEY_FORMAT) for each in chunks for n in (2, 3)]
    scope = "4e4e4e4e4e4e4e4e4e4e4e4e/74656e616e74"
    folder = f"{scope}/0123456789abcdef"
    (pack,) = make_packs(folder, 0x6553F100, list(map(entry_of, keys)))
    link = Link(chunk_of(keys[2]), folder, 12, parent_of(keys[2]))
    assert pack.name == f"packs/{folder}/6553f100.0080000200000064.2.cnr3ikfsPsCCiIzTg80OSw"
    assert link.name == f"links/{scope}/6262626262626262/0123456789abcdef.0000000c.6161616161616161"
    assert (Pack.parse(pack.name), Link.parse(link.name), pack.size) == (pack, link, 4 * 164)
    assert [pack.position(entry_of(key)) for key in keys] == [0, 1, 2, 3]
    for foreign in pack.name + ".bak", pack.name[:-1], pack.name.replace(".2.", ".99999."), link.name + "0":
        assert folder_of(foreign) is None


def test_amazons_redirect_is_named_as_a_wrong_region():
    text = "Received redirect without LOCATION, this normally indicates an incorrectly configured region"
    assert "not in the region us-east-1" in str(explain(OSError(text), "kv", "us-east-1", False))


@pytest.fixture(scope="module")
def server(isolated):
    with Garage() as server:
        yield server


@pytest.fixture
def section(server):
    return server.new_bucket()


@pytest.mark.slow
class TestCredentials:
    def test_a_profile_gives_the_keys_the_region_and_the_endpoint(self, section, opened, tmp_path):
        keys = f"aws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}"
        (tmp_path / "credentials").write_text(f"[kv]\n{keys}")
        (tmp_path / "config").write_text(f"[profile kv]\nregion=garage\nendpoint_url={section['endpoint']}")
        files = {"AWS_CONFIG_FILE": f"{tmp_path}/config", "AWS_PROFILE": "kv"}
        with credentials(
            WITHOUT_CREDENTIALS | files | {"AWS_SHARED_CREDENTIALS_FILE": f"{tmp_path}/credentials"}
        ):
            assert works(opened(backend="s3", s3={"bucket": section["bucket"]}))

    def test_variables_fill_in_what_the_settings_leave_out_and_no_more(self, section, opened):
        right = {"AWS_REGION": "garage", "AWS_ENDPOINT_URL_S3": section["endpoint"]}
        with credentials(ENVIRONMENT | right):
            assert works(opened(backend="s3", s3={"bucket": section["bucket"]}))
        wrong = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], "http://127.0.0.1:1")
        wrong |= {"AWS_REGION": "mars", "AWS_DEFAULT_REGION": "mars", "AWS_BUCKET": "other"}
        with credentials(ENVIRONMENT | wrong):
            assert works(opened(backend="s3", s3=section))

    def test_the_profile_can_put_the_bucket_into_the_hosts_name(self, server, section, opened, tmp_path):
        (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual")
        with Proxy(server) as proxy:
            variables = {"AWS_CONFIG_FILE": f"{tmp_path}/config", "no_proxy": "", "NO_PROXY": ""}
            with credentials(
                ENVIRONMENT | variables | dict.fromkeys(["http_proxy", "HTTP_PROXY"], proxy.endpoint)
            ):
                assert works(
                    opened(Role.TOOL, backend="s3", s3=section | {"endpoint": "http://s3.localhost"})
                )
        assert all(f" http://{section['bucket']}.s3.localhost" in line for line in proxy.requests)

    def test_a_credential_process_is_run(self, section, opened, tmp_path):
        (tmp_path / "keys").write_text(
            json.dumps({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET})
        )
        (tmp_path / "config").write_text(f"[default]\ncredential_process=cat {tmp_path}/keys")
        with credentials(WITHOUT_CREDENTIALS | {"AWS_CONFIG_FILE": f"{tmp_path}/config"}):
            assert works(opened(backend="s3", s3=section))

    def test_a_containers_role_is_renewed_before_it_expires(self, section, opened):
        served = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Token": ""}

        class Agent(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                soon = datetime.now(UTC) + timedelta(minutes=5)
                self.wfile.write(json.dumps(served | {"Expiration": soon.isoformat()}).encode())

        with HTTPServer(("127.0.0.1", 0), Agent) as agent:
            threading.Thread(target=agent.serve_forever, args=[0.01], daemon=True).start()
            variable = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{agent.server_port}/"}
            with credentials(WITHOUT_CREDENTIALS | variable):
                store = opened(Role.TOOL, backend="s3", s3=section)
                assert works(store)
                served["SecretAccessKey"] = "5" * 64
                with pytest.raises(StoreError, match="rejects the credentials"):
                    store.status()
                store.close()
            agent.shutdown()

    @pytest.mark.parametrize(
        "variables, cause", [({}, "no AWS credentials were found"), ({"AWS_PROFILE": "typo"}, "(typo)")]
    )
    def test_missing_credentials_are_named(self, section, opened, variables, cause):
        with credentials(WITHOUT_CREDENTIALS | variables):
            store = opened(Role.TOOL, backend="s3", s3=section)
            assert cause in store.info().warnings[0]
            store.close()

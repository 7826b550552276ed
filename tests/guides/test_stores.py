"""The set-up that each store's guide gives, on real servers. Each page shows the doctor's round trip."""

import shlex

import pytest

from tests.support.guide import Reader, blocks
from tests.support.s3_servers import MinIO, credentials
from tests.support.servers import Valkey

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("runtime_dir")]

SMALL = {"1GiB": "32MiB", "6TiB": "128MiB"}


def test_disk(tmp_path):
    with Reader("guides/disk.md", tmp_path, SMALL | {"/mnt/": f"{tmp_path}/"}) as reader:
        reader.follow("Add a disk")
    assert len(list(tmp_path.glob("nvme*/kvpool/*/journal"))) == 2


def test_encryption(tmp_path):
    paths = {"/etc/": f"{tmp_path}/", "~/": f"{tmp_path}/"}
    with Reader("guides/encryption.md", tmp_path, SMALL | paths) as reader:
        reader.follow("Turn it on")
    assert (tmp_path / "kvpool/key").stat().st_mode & 0o777 == 0o600


def test_valkey(tmp_path):
    _, commands, _ = blocks("guides/valkey.md", "Set it up")[0]
    flags = shlex.split(commands.partition("valkey-server")[2].replace("$VALKEY_PASSWORD", "CHOOSE_ONE"))
    with Reader("guides/valkey.md", tmp_path, SMALL) as reader:
        server = reader.enter_context(Valkey(*flags))
        reader.replace |= {"valkey-server": "true", "valkey:6379": server.address}
        assert "warning" not in reader.follow("Set it up").partition("ok      local")[2]


def test_s3(tmp_path):
    with credentials(), Reader("guides/s3.md", tmp_path, SMALL) as reader:
        bucket = reader.enter_context(MinIO()).new_bucket()
        reader.replace |= {
            "my-bucket": bucket["bucket"],
            "us-east-1": bucket["region"],
            "# endpoint: http://minio:9000": f"endpoint: {bucket['endpoint']}",
        }
        assert f"s3: s3://{bucket['bucket']}/kv at {bucket['endpoint']}" in reader.follow("Set it up")

"""Real S3 servers for tests and benchmarks, and a proxy that counts, delays and refuses requests.

with private_network(), MinIO() as server, credentials(), Proxy(server) as proxy:
    settings = {"backend": "s3", "s3": server.new_bucket() | {"endpoint": proxy.endpoint}}
"""

import asyncio
import contextlib
import os
import re
import subprocess
import threading
import urllib.request
from unittest import mock

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from obstore.store import S3Store

from kvpool.testing import eventually
from tests.support.servers import LOOPBACK, Server, free_port

KEY_ID, SECRET = "GK" + "1" * 24, "2" * 64
WITHOUT_CREDENTIALS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}
ENVIRONMENT = WITHOUT_CREDENTIALS | {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}


def credentials(variables=ENVIRONMENT):
    """Replaces all of AWS's variables for a block, so that nothing reads yours or asks a cloud's address."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return mock.patch.dict(os.environ, kept | variables, clear=True)


class S3Server(Server):
    """It takes the credentials in `ENVIRONMENT`, and checks the region."""

    region: str

    @property
    def endpoint(self):
        return f"http://{self.address}"

    def new_bucket(self):
        """Returns the `s3` section of the settings for an empty bucket."""
        bucket = f"test-{os.urandom(4).hex()}"
        eventually(lambda: self._try_put(f"/{bucket}"))
        return {"bucket": bucket, "endpoint": self.endpoint, "region": self.region}

    def client(self, section):
        """Returns obstore's own client of that bucket."""
        return S3Store(
            section["bucket"],
            endpoint=self.endpoint,
            region=self.region,
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            unsigned_payload=True,
            client_options={"allow_http": True},
        )

    def sizes(self, section):
        """Returns the size of every object in that bucket, by name."""
        return {each["path"]: each["size"] for each in self.client(section).list().collect()}

    def _try_put(self, path, body=b""):
        request = AWSRequest("PUT", self.endpoint + path, data=body)
        S3SigV4Auth(Credentials(KEY_ID, SECRET), "s3", self.region).add_auth(request)
        signed = urllib.request.Request(request.url, body, dict(request.headers), method="PUT")
        with contextlib.suppress(OSError), urllib.request.build_opener(_NO_PROXY).open(signed, timeout=30):
            return True


_NO_PROXY = urllib.request.ProxyHandler({})


class MinIO(S3Server):
    region = "eu-west-1"

    def __init__(self):
        port = free_port()
        listen = ["--address", f"127.0.0.1:{port}", "--certs-dir", "certs"]
        env = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_SITE_REGION": self.region}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_DRIVE_SYNC": "off"}
        super().__init__(["minio", "server", "data", *listen, "--quiet"], LOOPBACK, port, env)

    def fill(self, section):
        """Gives the bucket a quota that no KV fits into."""
        quota = b'{"quota": 1024, "size": 1024, "quotatype": "hard"}'
        assert self._try_put(f"/minio/admin/v3/set-bucket-quota?bucket={section['bucket']}", quota)


class Garage(S3Server):
    region = "garage"

    def __init__(self):
        port, rpc = free_port(), f"127.0.0.1:{free_port()}"
        super().__init__(["garage", "-c", "garage.toml", "server"], LOOPBACK, port, {"RUST_LOG": "warn"})
        (self.directory / "garage.toml").write_text(
            f'metadata_dir = "{self.directory}/meta"\ndata_dir = "{self.directory}/data"\n'
            'db_engine = "lmdb"\nreplication_factor = 1\ncompression_level = "none"\n'
            f'rpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\nrpc_secret = "{"3" * 64}"\n'
            f'[s3_api]\ns3_region = "{self.region}"\napi_bind_addr = "{self.address}"\n'
            'root_domain = ".s3.localhost"\n'
        )

    def __enter__(self):
        self.start()
        try:
            node = self._admin("node id -q").partition("@")[0]
            self._admin(f"layout assign -z a -c 10G {node}")
            self._admin("layout apply --version 1")
            self._admin(f"key import --yes {KEY_ID} {SECRET}")
            self._admin(f"key allow --create-bucket {KEY_ID}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def fill(self, section):
        """Gives the bucket a quota that no KV fits into."""
        (row,) = (row for row in self._admin("bucket list").splitlines() if section["bucket"] in row)
        self._admin(f"bucket set-quotas {row.split()[0]} --max-size 1KiB")

    def _admin(self, command):
        arguments = ["garage", "-c", "garage.toml", *command.split()]
        return subprocess.run(
            arguments, cwd=self.directory, check=True, capture_output=True, text=True
        ).stdout


class Proxy:
    """Stands in front of a server, on a thread of its own.

    `requests` has the first line of each request, which is held back for `latency` seconds. Where
    `refuse(line)` returns a status and S3's code for an error, the proxy answers with those itself.
    """

    def __init__(self, server):
        self.requests, self.latency, self.refuse = [], 0.0, lambda line: None
        self._server_port, self._port = server.port, free_port()
        self.endpoint = f"http://127.0.0.1:{self._port}"

    def __enter__(self):
        self._is_listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        self._thread.start()
        assert self._is_listening.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._relay, "127.0.0.1", self._port, backlog=1024)
        self._is_listening.set()
        await self._stop.wait()
        listener.close()

    async def _relay(self, from_client, to_client):
        ended = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.suppress(*ended), contextlib.ExitStack() as stack:
            stack.callback(to_client.close)
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
            stack.callback(to_server.close)
            stack.callback(asyncio.create_task(self._copy(from_server, to_client)).cancel)
            while head := await from_client.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?im)^content-length: (\d+)", head)
                body = await from_client.readexactly(int(length[1]) if length else 0)
                self.requests.append(line := head.partition(b"\r\n")[0].decode())
                await asyncio.sleep(self.latency)
                if refusal := self.refuse(line):
                    error = "" if line.startswith("HEAD") else f"<Error><Code>{refusal[1]}</Code></Error>"
                    answer = f"HTTP/1.1 {refusal[0]} No\r\nContent-Length: {len(error)}\r\n\r\n{error}"
                    to_client.write(answer.encode())
                else:
                    to_server.write(head + body)

    @staticmethod
    async def _copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**20):
                writer.write(data)
                await writer.drain()

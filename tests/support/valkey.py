"""Certificates and Sentinels for Valkey servers."""

import subprocess

from tests.support.servers import Valkey


class Certificate:
    """A self-signed certificate for `names`, such as `DNS:localhost`, and the flags that serve it."""

    def __init__(self, directory, names):
        self.path, key = directory / "certificate.pem", directory / "key.pem"
        request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
        more = ["-addext", f"subjectAltName={names}", "-keyout", key, "-out", self.path]
        subprocess.run([*request.split(), *more], check=True, capture_output=True)
        self.flags = ("--tls-cert-file", self.path, "--tls-key-file", key, "--tls-ca-cert-file", self.path)
        self.flags += ("--tls-auth-clients", "no", "--tls-replication", "yes", "--tls-cluster", "yes")


class Sentinel(Valkey):
    """`lines` are those of its file, each without the leading `sentinel`."""

    def __init__(self, lines, *flags, tls=False):
        super().__init__(*flags, "--sentinel", tls=tls)
        file = self.directory / "sentinel.conf"
        file.write_text("".join(f"sentinel {line}\n" for line in lines))
        self._arguments.insert(1, file)

"""Limits the speed of a host's link in a private `Network`, with the kernel's traffic control.

A server on that host is then reached over a full-duplex link of that speed, at almost no cost in CPU time.
"""

import json
import shutil
import socket
import subprocess

from tests.support.servers import LOOPBACK

LEAST_BURST_BYTES = 4096
QUEUE = "20ms"
"""The longest that a packet waits for the link. What would wait longer is dropped, as by a switch."""


def can_limit(network):
    return network.real and shutil.which("tc") is not None


def limit(host, bytes_per_second):
    """Lets so many bytes a second pass to the host, headers included, and as many from it."""
    assert host.netns, "Only a link in a private network may be limited."
    (inner,) = json.loads(subprocess.check_output(host.command("ip", "-json", "link", "show", "eth0")))
    outer = socket.if_indextoname(inner["link_index"])
    burst = max(round(bytes_per_second / 1000), LEAST_BURST_BYTES)
    bucket = ["tbf", "rate", f"{round(8 * bytes_per_second)}bit", "burst", burst, "latency", QUEUE]
    for sender, device in ((host, "eth0"), (LOOPBACK, outer)):
        subprocess.run(sender.command("tc", "qdisc", "replace", "dev", device, "root", *bucket), check=True)

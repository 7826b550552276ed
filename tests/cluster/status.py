"""`kvpool status` for a machine, run in this process, which is quick enough to poll."""

import os
import time
from unittest import mock

from kvpool.config import load_settings
from kvpool.testing import eventually
from kvpool.tools.status import read_status


def status_of(machine, condition):
    """A machine's status, once it meets the condition."""

    def seen():
        with mock.patch.dict(os.environ, machine.env):
            status = read_status(load_settings())
        return status if condition(status) else time.sleep(0.2)

    return eventually(seen, 120)


def cluster_of(machine, condition):
    return status_of(machine, lambda status: status.cluster and condition(status.cluster)).cluster


def has_nodes(count):
    return lambda cluster: cluster["healthy"] and len(cluster.get("nodes", ())) == count

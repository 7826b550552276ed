import json

import pytest

from tests.support.servers import Master, StorageNode, private_network


@pytest.fixture
def cluster(runtime_dir, monkeypatch):
    """A Mooncake master with a storage node, which `MOONCAKE_CONFIG_PATH` names as on an Ascend host."""
    with private_network(), Master() as master, StorageNode(master, "64MB"):
        file = runtime_dir / "mooncake.json"
        content = {"metadata_server": "P2PHANDSHAKE", "protocol": "ascend", "device_name": ""}
        sizes = {"global_segment_size": 0, "local_buffer_size": "16MB"}
        file.write_text(json.dumps(content | sizes | master.section))
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file))
        yield master

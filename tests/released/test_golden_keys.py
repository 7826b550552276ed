"""The namespace ids and keys of format 1, against literals. A pool that people have goes cold if one drifts.

They are read from the outside: from the file names of a disk store, and from `kvpool explain`. An engine now
writes format 2, so for its KV they are the keys that it would read.
`python -m tests.released.test_golden_keys` prints `golden_keys.yaml` as the release gives it.
"""

import contextlib
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from PIL import Image

from tests.ops.commands import config_file, kvpool
from tests.released.fixed_models import write_model
from tests.support.disk import stored_objects
from tests.support.harness import Engine, connector
from tests.support.process import Process
from tests.support.released_kvpool import ReleasedEngine, ReleasedProcess

pytestmark = pytest.mark.engine

GOLDEN = Path(__file__).with_name("golden_keys.yaml")
RECORDS = b"kvpool-table".hex()
TOKENS = list(range(10, 140))
DISK = {"backend": "disk", "disk": {"path": "pool"}}

# The cache of a GPU is canonical by default. That of the tests' CPU platform is opaque unless told otherwise.
CANONICAL = {"byte_format": "canonical"}
KV_CASES = {
    "dense": ("llama", CANONICAL, {}),
    "dense, tagged and salted": ("llama", CANONICAL | {"namespace": "blue"}, {"cache_salt": "tenant"}),
    "dense, opaque": ("llama", {"byte_format": "opaque"}, {}),
    "dense, sampled weights": ("large", CANONICAL, {}),
    "mla": ("mla", CANONICAL, {}),
    "window": ("window", CANONICAL, {}),
    "mamba": ("mamba", CANONICAL, {}),
}
GOLDEN_2 = (
    "bd3cdbb3f12b7ff62189434b70bebd9c",
    [
        "784ef1875c201a25c3a40c02b70f23f9b5e7a4508f111f72ca549bce0080000000008000",
        "784ef1875c201a25c3a40c02b70f23f9b5e7a4508f111f72ca549bce0080000100008000",
        "8f111f72ca549bce5d0c1407496b23f9b5e7a45000000000000000000080000000008000",
        "8f111f72ca549bce5d0c1407496b23f9b5e7a45000000000000000000080000100008000",
    ],
)
CASES = [*KV_CASES, "encoder", "python api"]


def fix_the_machine(child):
    """Fixes what a namespace rightly takes from its surroundings: the CPU, the hash seed, and the defaults
    that Transformers adds to a model's `config.json`."""
    import torch
    from transformers import PreTrainedConfig

    torch.backends.cpu.get_cpu_capability = lambda: "AVX2"
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    platform.machine = lambda: "x86_64"
    os.environ.pop("PYTHONHASHSEED", None)
    os.environ.pop(
        "VLLM_SSM_CONV_STATE_LAYOUT", None
    )  # vLLM sets it on some CPUs, in the tests' process too.
    to_dict = PreTrainedConfig.to_dict

    def as_in_the_file(config):
        whole, written = to_dict(config), json.loads(Path("model/config.json").read_text())
        # These stay as they are, because an id must not depend on them.
        ignored = {name: whole.get(name) for name in ("_name_or_path", "transformers_version", "dtype")}
        return written | ignored if config.model_type == written["model_type"] else whole

    PreTrainedConfig.to_dict = as_in_the_file


class FixedMachine(Process):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.execute(fix_the_machine)


class FixedEngine(Engine, FixedMachine):
    pass


class FixedReleasedEngine(ReleasedEngine, FixedMachine):
    pass


def save_through_the_api(child):
    import torch

    from kvpool import Pool

    with Pool(DISK | {"timeout": 30}) as pool:
        pool.register([torch.ones(16, 2, 16, 64, dtype=torch.float16) for _ in range(2)], model="my-model")
        assert pool.save(TOKENS, range(8)) == 128


def write_pool(case, engine_class, process_class):
    """Fills `pool` in the working directory. The model's path is relative, as vLLM hashes it with media."""
    if case == "python api":
        with process_class() as process:
            process.execute(save_through_the_api)
        return
    if case == "encoder":
        settings = connector(**DISK)["kv_connector_extra_config"]
        encoder = {
            "ec_connector": "KVPoolECConnector",
            "ec_role": "ec_both",
            "ec_connector_extra_config": settings,
        }
        model, arguments = "llava", {"ec_transfer_config": encoder}
        prompt = {"prompt": "w5 <image> w6", "multi_modal_data": {"image": Image.new("RGB", (56, 56), "red")}}
    else:
        model, settings, request = KV_CASES[case]
        arguments = {"kv_transfer_config": connector(**DISK, **settings)}
        prompt = {"prompt_token_ids": TOKENS, **request}
    write_model(model, Path("model"))
    with engine_class("./model", dtype="float32", block_size=16, **arguments) as engine:
        engine.generate(prompt, max_tokens=1)


def read_pool():
    """The namespace of `pool` in the working directory, with its facts and the keys of its objects."""
    keys = sorted(key.hex() for key in stored_objects("pool") if key[:12].hex() != RECORDS)
    (namespace,) = kvpool("explain", "--json", "-c", config_file(Path(), **DISK)).json["namespaces"]
    return {"id": namespace["id"], "facts": namespace["facts"], "keys": keys}


def keys_to_read(scheduler):
    from kvpool.connector.scheduler.chunk_keys import format_1_keys

    pool = scheduler.connector.scheduler
    (state,), (old, layout) = pool.requests.values(), pool.namespace.previous
    groups = scheduler.connector.pool_config.format_1_groups
    chunks = format_1_keys(old.id, groups, state.request, state.admission.lookup.content)
    keys = [
        (key + suffix).hex() for key in chunks for each in layout.sections for suffix in layout.suffixes(each)
    ]
    return {"id": old.id.hex(), "facts": dict(old.facts), "keys": keys}


def start_engine(case):
    model, settings, request = KV_CASES[case]
    write_model(model, Path("model"))
    engine = FixedEngine(
        "./model", dtype="float32", block_size=16, kv_transfer_config=connector(**DISK, **settings)
    )
    engine.enqueue([{"prompt_token_ids": TOKENS, **request}], max_tokens=1)
    return engine


@pytest.mark.parametrize("case", CASES)
def test_ids_and_keys_are_those_of_the_release(case, tmp_path, monkeypatch):
    golden = yaml.safe_load(GOLDEN.read_text())[case]
    monkeypatch.chdir(tmp_path)
    if case in KV_CASES:
        with start_engine(case) as engine:
            found = engine.in_scheduler(keys_to_read)
            engine.finish()
        assert set(golden["keys"]) <= set(found["keys"])  # Mamba keeps a state for only some chunks.
    else:
        write_pool(case, FixedEngine, Process)
        assert (found := read_pool())["keys"] == golden["keys"]
    assert {name: found["facts"].get(name) for name in golden["facts"]} == golden["facts"]
    assert found["id"] == golden["id"]


def test_the_family_and_the_keys_of_format_2_stay_as_they_are(tmp_path, monkeypatch):
    """The namespace's id also follows the code of vLLM, and a peer is found whatever that is."""
    monkeypatch.chdir(tmp_path)
    with start_engine("dense, tagged and salted") as engine:
        engine.finish()
        family = engine.in_scheduler(lambda scheduler: scheduler.connector.scheduler.namespace.sharing.family)
    assert (family, [key[24:] for key in read_pool()["keys"]]) == GOLDEN_2


def main():
    print("# What kvpool 0.1.0 writes for the cases of test_golden_keys.py. These values must never change.")
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            write_pool(case, FixedReleasedEngine, ReleasedProcess)
            yaml.safe_dump({case: read_pool()}, sys.stdout, sort_keys=False, width=200)


if __name__ == "__main__":
    main()

"""Objects that the release may have stored wrongly are not served, and its other objects beside them are."""

import pytest

from tests.encoder.instances import ec_connector
from tests.engine.test_adapters import LORA, adapter, add, check_adapter
from tests.engine.test_bad_bytes import spoil_once
from tests.engine.test_media import COUNTED, about
from tests.support.harness import Engine, check, checkpoint, connector, prompt, reference
from tests.support.released_kvpool import ReleasedEngine

pytestmark = pytest.mark.engine

TOKENS = prompt(200)


@pytest.fixture
def disk(tmp_path):
    return {"backend": "disk", "disk": {"path": str(tmp_path)}}


def test_media_that_were_named_by_a_counter(disk):
    both = {"kv_transfer_config": connector(**disk), "ec_transfer_config": ec_connector("ec_both", **disk)}
    with ReleasedEngine("llava", **both, **COUNTED) as old:
        old.generate_all([about("red"), TOKENS])
    with Engine("llava", **both, **COUNTED) as new:
        check(new.generate(about("blue")), 0, about("blue"), "llava")
        check(new.generate(TOKENS), 192, TOKENS, "llava")


def test_an_adapter_that_was_swapped_under_a_request(disk):
    first = adapter(checkpoint("lora", 0))
    with ReleasedEngine(kv_transfer_config=connector(**disk), **LORA) as old:
        old.generate(TOKENS)
        old.enqueue([TOKENS], lora=first)
        add(old, adapter(checkpoint("lora", 1), load_inplace=True))
        old.finish()
    with Engine(kv_transfer_config=connector(**disk), **LORA) as new:
        check_adapter(new.generate(TOKENS, lora=first), 0, 0)
        check(new.generate(TOKENS), 192, TOKENS)


def test_a_model_whose_two_implementations_had_one_namespace(disk):
    with ReleasedEngine(
        "deepseek_v3", kv_transfer_config=connector(**disk), model_impl="transformers"
    ) as old:
        old.generate(TOKENS)
    with Engine("deepseek_v3", kv_transfer_config=connector(**disk)) as new:
        check(new.generate(TOKENS), 0, TOKENS, "deepseek_v3")


@pytest.mark.parametrize("layerwise", [False, True])
def test_kv_with_nan_is_removed_and_replaced(disk, layerwise):
    with ReleasedEngine(kv_transfer_config=connector(**disk)) as old:
        spoil_once(old, "layers.0.mlp")
        old.generate(TOKENS, max_tokens=1)
    with Engine(kv_transfer_config=connector(layerwise=layerwise, **disk)) as new:
        assert new.generate(TOKENS).tokens == reference("llama", TOKENS)
        new.forget()
        assert new.metric("vllm:kvpool_checksum_rejections") == 3
        check(new.generate(TOKENS), 192, TOKENS)


def test_an_encoding_with_nan_is_removed_and_replaced(disk):
    pool = ec_connector("ec_both", **disk)
    with ReleasedEngine("llava", ec_transfer_config=pool) as old:
        spoil_once(old, "multi_modal_projector")
        old.generate(about("red"), max_tokens=1)
    for hits in (0, 1):
        with Engine("llava", ec_transfer_config=pool) as new:
            assert new.generate(about("red")).tokens == reference("llava", about("red"))
            assert new.metric("vllm:kvpool_encoder_hits") == hits

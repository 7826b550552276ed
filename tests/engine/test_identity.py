"""Which engines share KV, and when an engine stops sharing."""

import json
import shutil

import pytest

from tests.engine.harness import Engine, Server, check, checkpoint, connector, prompt, reference, saved

pytestmark = pytest.mark.engine

TOKENS = prompt(200)
LORA = {"enable_lora": True, "max_lora_rank": 8}
TRAINER = """
import os
from vllm.v1.core.sched.scheduler import Scheduler

class Late(Scheduler):
    def __init__(self, *arguments, **keywords):  # The workers have loaded by now.
        os.remove({link!r})
        os.symlink({target!r}, {link!r})
        super().__init__(*arguments, **keywords)
"""


def install(source, path):
    """Writes over the files that are there, as a training job would."""
    return shutil.copytree(source, path, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def neighbour():
    """An engine that has put `TOKENS` in the pool."""
    with Engine(kv_transfer_config=connector()) as engine:
        saved(engine, TOKENS)
        yield engine


def test_a_copy_of_the_checkpoint_hits_and_other_weights_at_its_path_miss(neighbour, tmp_path):
    with Engine(install(checkpoint("llama"), tmp_path), kv_transfer_config=connector()) as copy:
        check(copy.generate(TOKENS), 192, TOKENS)
    other = checkpoint("llama", seed=1)
    with Engine(install(other, tmp_path), kv_transfer_config=connector()) as retrained:
        check(retrained.generate(TOKENS), 0, TOKENS, other)


def test_an_engine_whose_checkpoint_is_replaced_after_the_load_shares_nothing(neighbour, tmp_path):
    older = checkpoint("llama", seed=1)
    (latest := tmp_path / "latest").symlink_to(older)
    trainer = {"scheduler_cls": "trainer.Late", "env": {"PYTHONPATH": tmp_path}}
    (tmp_path / "trainer.py").write_text(TRAINER.format(link=str(latest), target=str(checkpoint("llama"))))
    with Engine(latest, kv_transfer_config=connector(), **trainer) as engine:
        check(engine.generate(TOKENS), 0, TOKENS, older)
    assert "changed while this engine started" in engine.log


def test_an_override_of_the_model_config_misses(neighbour):
    overridden = {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}}
    with Engine(kv_transfer_config=connector(), **overridden) as engine:
        check(engine.generate(TOKENS), 0, TOKENS, engine=overridden)
    assert reference("llama", TOKENS, engine=overridden) != reference("llama", TOKENS)


def test_after_a_reset_an_engine_is_served_nothing_old_and_its_neighbour_loses_nothing(neighbour):
    with Engine(kv_transfer_config=connector()) as engine:
        check(engine.generate(TOKENS), 192, TOKENS)
        engine.drain()
        assert engine.call("reset_prefix_cache", reset_connector=True)
        check(engine.generate(TOKENS), 0, TOKENS)
        engine.forget()
        check(engine.generate(TOKENS), 192, TOKENS)
    neighbour.forget()
    check(neighbour.generate(TOKENS), 192, TOKENS)


def test_an_engine_that_wakes_hits_again_unless_its_weights_have_changed(neighbour):
    def retrain(model):
        for name, weight in model.named_parameters():
            if "qkv_proj" in name:
                weight.data.neg_()

    with Engine(kv_transfer_config=connector()) as engine, Engine() as plain:
        engine.call("sleep")
        engine.call("wake_up")
        check(engine.generate(TOKENS), 192, TOKENS)

        engine.call("sleep")
        engine.call("wake_up")
        for each in (engine, plain):
            each.call("apply_model", retrain)
        output = engine.generate(TOKENS)
        assert (output.pooled, output.tokens) == (0, plain.generate(TOKENS).tokens)
        assert output.tokens != reference("llama", TOKENS)


def expected(seed):
    """The output with one of the adapters."""
    lora = {"lora_name": f"{seed}", "lora_int_id": seed + 1, "lora_path": str(checkpoint("lora", seed))}
    return reference("llama", TOKENS, engine=LORA, lora=lora)


def test_an_adapter_hits_across_engines_and_misses_once_reloaded_with_other_weights(neighbour, tmp_path):
    assert len({str(tokens) for tokens in (expected(0), expected(1), reference("llama", TOKENS))}) == 3
    lora = {"lora_name": "ours", "lora_int_id": 1, "lora_path": str(install(checkpoint("lora"), tmp_path))}
    with Engine(kv_transfer_config=connector(), **LORA) as first:
        saved(first, TOKENS, lora=lora)
        check(first.generate(TOKENS), 192, TOKENS)  # The base model's KV is still its own.

    with Engine(kv_transfer_config=connector(), **LORA) as second:
        output = second.generate(TOKENS, lora=lora)
        assert (output.pooled, output.tokens) == (192, expected(0))
        second.forget()
        install(checkpoint("lora", seed=1), tmp_path)
        second.run(lambda llm: llm.llm_engine.remove_lora(1))
        output = second.generate(TOKENS, lora=lora)
        assert (output.pooled, output.tokens) == (0, expected(1))

    with Engine(kv_transfer_config=connector(), **LORA) as third:
        saved(third, TOKENS, lora=lora)
        output = third.generate(TOKENS, lora=lora)
        assert (output.pooled, output.tokens) == (192, expected(1))


def test_an_adapter_replaced_over_http_misses(runtime_dir, tmp_path):
    flags = ["--enable-lora", "--max-lora-rank", 8, "--kv-transfer-config", json.dumps(connector())]
    with Server("llama", *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        for seed, hits in ((0, (0, 192)), (1, (0,))):
            path = install(checkpoint("lora", seed), tmp_path)
            adapter = {"lora_name": "ours", "lora_path": str(path), "load_inplace": bool(seed)}
            server.post("/v1/load_lora_adapter", adapter)
            for hit in hits:
                output = server.generate(TOKENS, model="ours")
                assert (output.pooled, output.tokens) == (hit, expected(seed))
                server.forget()


def test_an_image_is_part_of_a_prompts_identity():
    from PIL import Image

    text = " ".join(f"w{token}" for token in prompt(130))
    red, blue = (
        {"prompt": f"<image> {text}", "multi_modal_data": {"image": Image.new("RGB", (56, 56), colour)}}
        for colour in ("red", "blue")
    )
    with Engine("llava", kv_transfer_config=connector()) as engine:
        saved(engine, red)
        check(engine.generate(blue), 0, blue, "llava")
        check(engine.generate(red), 128, red, "llava")

"""LoRA adapters are known by the content that the workers have loaded."""

import json
import shutil

import pytest

from tests.support.harness import (
    Engine,
    Server,
    check,
    checkpoint,
    connector,
    prompt,
    reference,
    saved,
    wait_until,
)

pytestmark = pytest.mark.engine

TOKENS = prompt(200)
LORA = {"enable_lora": True, "max_lora_rank": 8}


def install(seed, path):
    """Writes an adapter over the files that are there, as a training job would."""
    return shutil.copytree(checkpoint("lora", seed), path, dirs_exist_ok=True)


def adapter(path, name="ours", number=1, **fields):
    return {"lora_name": name, "lora_int_id": number, "lora_path": str(path), **fields}


def check_adapter(output, pooled, seed, tokens=TOKENS):
    check(output, pooled, tokens, engine=LORA, lora=adapter(checkpoint("lora", seed), f"{seed}", seed + 1))


def add(engine, lora):
    def load(llm):
        from vllm.lora.request import LoRARequest

        return llm.llm_engine.add_lora(LoRARequest(**lora))

    assert engine.run(load)


@pytest.fixture
def start(runtime_dir):
    return lambda **arguments: Engine(kv_transfer_config=connector(), **LORA | arguments)


def test_an_adapter_that_arrives_after_the_start_is_shared_by_its_content(start, tmp_path):
    with start() as one, start() as other:
        saved(one, TOKENS, lora=adapter(install(0, tmp_path / "one")))
        check_adapter(other.generate(TOKENS, lora=adapter(install(0, tmp_path / "copy"), "alias", 7)), 192, 0)
        check_adapter(other.generate(TOKENS, lora=adapter(install(1, tmp_path / "next"))), 0, 1)
        check(other.generate(TOKENS), 0, TOKENS)


def test_an_adapter_saves_its_generated_tokens_too(start):
    lora = adapter(checkpoint("lora"))
    with start() as engine:
        longer = TOKENS[:100] + engine.generate(TOKENS[:100], lora=lora, max_tokens=40).tokens
        engine.forget()
        check_adapter(engine.generate(longer, lora=lora), 128, 0, longer)


@pytest.mark.parametrize("same_path", [False, True], ids=["new path", "same path"])
@pytest.mark.parametrize("begun", [False, True], ids=["queued", "running"])
def test_a_swap_under_a_request_poisons_neither_adapter(start, tmp_path, same_path, begun):
    old = adapter(install(0, tmp_path / "old"))
    with start(max_num_batched_tokens=32) as engine:
        engine.generate(prompt(20, 9), lora=old)
        engine.enqueue([TOKENS], lora=old)
        while begun and not engine.in_scheduler(lambda scheduler: bool(scheduler.running)):
            engine.run(lambda llm: llm.llm_engine.step() and None)
        add(engine, adapter(install(1, tmp_path / ("old" if same_path else "new")), load_inplace=True))
        engine.finish()
    with start() as other:
        for seed in (0, 1):
            lora = adapter(checkpoint("lora", seed), f"{seed}", seed + 1)
            check_adapter(other.generate(TOKENS, lora=lora), 0, seed)


def test_a_request_that_was_queued_at_a_swap_is_not_served_the_old_adapters_kv(start):
    old = adapter(checkpoint("lora", 0))
    with start() as engine:
        saved(engine, TOKENS, lora=old)
        engine.enqueue([TOKENS], lora=old)
        add(engine, adapter(checkpoint("lora", 1), load_inplace=True))
        check_adapter(engine.finish()[0], 0, 1)


def test_files_that_are_overwritten_count_only_once_the_workers_load_them(start, tmp_path):
    lora, evicting = adapter(install(0, tmp_path)), adapter(checkpoint("lora", 2), "other", 2)
    with start() as other:
        saved(other, TOKENS, lora=adapter(checkpoint("lora", 1)))
    with start() as engine:
        saved(engine, TOKENS, lora=lora)
        install(1, tmp_path)
        check_adapter(engine.generate(TOKENS, lora=lora), 0, 0)
        engine.generate(prompt(20), lora=evicting)  # The engine holds one adapter, so it reads ours again.
        engine.forget()
        check_adapter(engine.generate(TOKENS, lora=lora), 192, 1)


def test_files_that_change_between_the_lookup_and_the_load_poison_nothing(start, tmp_path):
    source = checkpoint("lora", 1)

    def overwrite_when_loaded(worker):
        manager = worker.model_runner.lora_manager
        load = manager._load_adapter
        manager._load_adapter = lambda r: shutil.copytree(source, r.lora_path, dirs_exist_ok=True) and load(r)

    with start() as engine:
        engine.call("collective_rpc", overwrite_when_loaded)
        check_adapter(engine.generate(TOKENS, lora=adapter(install(0, tmp_path))), 0, 1)
        engine.drain()
        assert engine.metric("vllm:kvpool_dropped_tokens", reason="adapter_changed") == 192
    with start() as other:
        check_adapter(other.generate(TOKENS, lora=adapter(checkpoint("lora", 0))), 0, 0)


def test_an_adapter_whose_files_are_removed_after_its_load_still_hits(start, tmp_path):
    lora = adapter(install(0, tmp_path / "adapter"))
    with start() as engine:
        saved(engine, TOKENS, lora=lora)
        shutil.rmtree(tmp_path / "adapter")
        check_adapter(engine.generate(TOKENS, lora=lora), 192, 0)


def test_kv_that_rests_on_the_old_adapters_blocks_in_vllms_cache_is_not_shared(start, tmp_path):
    lora = adapter(install(0, tmp_path))
    with start() as engine:
        engine.generate(TOKENS[:100], lora=lora)
        add(engine, adapter(install(1, tmp_path), load_inplace=True))
        assert engine.generate(TOKENS, lora=lora).cached == 96
    with start() as other:
        check_adapter(other.generate(TOKENS, lora=lora), 0, 1)


def test_a_setting_that_changes_how_an_adapter_is_applied_keeps_engines_apart(start):
    # The reference engine is shared, and knows the adapters of other tests by their numbers.
    lora = adapter(checkpoint("embedding_lora"), "embedding", 100)
    flag = {"enable_lora_embedding_modules": True}
    with start() as without:
        saved(without, TOKENS, lora=lora)
        saved(without, TOKENS)
    with start(**flag) as engine:
        check(engine.generate(TOKENS, lora=lora), 0, TOKENS, engine=LORA | flag, lora=lora)
        check(engine.generate(TOKENS), 192, TOKENS)
    assert len({str(reference("llama", TOKENS, engine=each, lora=lora)) for each in (LORA, LORA | flag)}) == 2


def test_an_adapter_replaced_over_http_misses_and_then_hits_as_itself(runtime_dir, tmp_path):
    flags = ["--enable-lora", "--max-lora-rank", 8, "--kv-transfer-config", json.dumps(connector())]
    with Server("llama", *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        for turn, (seed, hits) in enumerate([(0, (0, 192)), (1, (0, 192)), (0, (192,))]):
            body = {
                "lora_name": "ours",
                "lora_path": str(install(seed, tmp_path)),
                "load_inplace": bool(turn),
            }
            server.post("/v1/load_lora_adapter", body)
            for hit in hits:
                check_adapter(server.generate(TOKENS, model="ours"), hit, seed)
                server.forget()


def test_an_adapter_in_a_pickle_is_told_apart_whatever_safetensors_lie_beside_it(runtime_dir, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    def pickled(seed):
        path = install(seed, tmp_path / str(seed))
        torch.save(load_file(path / "adapter_model.safetensors"), path / "adapter_model.bin")
        (path / "adapter_model.safetensors").unlink()
        save_file({"unused": torch.zeros(2)}, path / "new_embeddings.safetensors")
        return adapter(path, f"adapter {seed}", seed + 1)

    with Engine(kv_transfer_config=connector(), **LORA) as engine:
        saved(engine, TOKENS, lora=(first := pickled(0)))
        check_adapter(engine.generate(TOKENS, lora=pickled(1)), 0, 1)
        check_adapter(engine.generate(TOKENS, lora=first), 192, 0)


def test_an_adapter_that_is_slow_to_read_delays_no_other_lookup(start, tmp_path):
    gate = tmp_path / "gate"

    def slow_down_the_schedulers_reads(scheduler):
        from kvpool.connector.identity import lora

        def read(path, read=lora._read):
            wait_until(gate.exists)
            return read(path)

        lora._read = read

    with start() as engine:
        saved(engine, TOKENS)
        engine.in_scheduler(slow_down_the_schedulers_reads)
        # These are twice as many as the lookup threads.
        engine.enqueue([prompt(100, seed) for seed in range(8)], lora=adapter(checkpoint("lora")))
        engine.enqueue([TOKENS])
        while not (running := engine.in_scheduler(lambda s: [r.lora_request for r in s.running])):
            engine.run(lambda llm: llm.llm_engine.step() and None)
        gate.touch()
        assert running == [None]
        check(engine.finish()[-1], 192, TOKENS)

"""Real SGLang engines on the pool. Each test asserts the hit, by SGLang's own count, and the output."""

import json
import os
import re
import runpy
import shlex
import shutil
import sys
import time
import urllib.request
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvpool.erasure.log import NEAR_POLL_SECONDS
from tests.ops.commands import kvpool
from tests.support.harness import Engine, check, checkpoint, connector, prompt, saved, wait_until
from tests.support.node_server import node_server
from tests.support.process import EngineError
from tests.support.servers import Valkey, free_port, private_network
from tests.support.sglang_engine import ON_A_CPU, SGLang, SGLangProcess, storage

pytestmark = pytest.mark.engine

TOKENS, OTHER, THIRD, FOURTH = (prompt(400, seed) for seed in range(4))
MANUAL = Path(__file__).parents[2] / "docs/guides/sglang.md"


@pytest.fixture(scope="module")
def expected():
    """The tokens of an engine without any prefix cache."""
    with SGLang(disable_radix_cache=True) as engine:
        answer = cache(lambda tokens: engine.generate(list(tokens)).tokens)
        yield lambda tokens: answer(tuple(tokens))


@pytest.fixture
def pool():
    with node_server() as server:
        yield server


def start(pool, model="llama", settings=(), **arguments):
    return SGLang(model, storage(config=str(pool.config), **dict(settings)), **arguments)


def changed(family, directory, **changes):
    """Returns a copy of a checkpoint, with these entries in its config."""
    config = Path(shutil.copytree(checkpoint(family), directory / family), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return config.parent


def add_tensors(file, tensors):
    save_file(load_file(file) | {name: each.astype(np.float32) for name, each in tensors.items()}, file)


def computed(engine, tokens, **options):
    """Has an engine compute a prompt that the pool does not give it, and forget it. Returns its answer."""
    pooled, answer = engine.generate(tokens, **options)
    assert pooled == 0
    engine.forget()
    return answer


def hit(engine, tokens, **options):
    answer = engine.generate(tokens, **options)
    engine.forget()
    return answer


class ServedSGLang(SGLangProcess):
    """`sglang serve` or `python -m sglang.launch_server`, on the CPU."""

    def __init__(self, argv):
        super().__init__()
        self._url = f"http://127.0.0.1:{(port := free_port())}"
        options = ON_A_CPU | {"model_path": checkpoint("llama"), "port": port, "skip_server_warmup": True}
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if flag in argv:
                argv[argv.index(flag) + 1] = str(value)
            else:
                argv += [flag] if value is True else [flag, str(value)]

        def serve(child):
            from sglang.cli.main import main

            if argv[0] == "python":
                sys.argv = argv[2:]
                runpy.run_module(argv[2], run_name="__main__")
            sys.argv = argv
            main()

        self.submit(serve)

    def ask(self, path, body=None, method="POST"):
        assert self.alive and not self._connection.poll(), self.log
        request = urllib.request.Request(
            self._url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}, method=method
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            return error.read().decode()
        except OSError:
            return None

    def generate(self, tokens):
        greedy = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": greedy}
        reply = json.loads(wait_until(lambda: self.ask("/generate", body), "SGLang to answer"))
        wait_until(lambda: "Cache flushed" in self.ask("/flush_cache"), "SGLang to be idle")
        return (reply["meta_info"]["cached_tokens_details"] or {}).get("storage", 0), reply["output_ids"]


def test_the_manuals_commands_survive_a_restart(runtime_dir, expected, monkeypatch, tmp_path):
    def traffic():
        return kvpool("status", "--json").json["traffic"]

    (for_a_busy_machine := tmp_path / "kvpool.yaml").write_text("timeout: 30")
    monkeypatch.setenv("KVPOOL_CONFIG", str(for_a_busy_machine))
    serve, commands = re.findall(r"```bash\n(.*?)```", MANUAL.read_text(), re.S)
    argv = shlex.split(serve.replace("\\\n", ""))
    with ServedSGLang(list(argv)) as first:
        assert first.generate(TOKENS) == (0, expected(TOKENS))
        assert "4 times the 16.12 MiB that the engines here cache themselves" in first.log
        first.generate(OTHER[:100])  # It is too short for SGLang to ask the pool.
        wait_until(lambda: traffic()["requests"] == 2, "both reports", 20)
    patient = ["--hicache-storage-prefetch-policy", "wait_complete"]
    with ServedSGLang(["python", "-m", "sglang.launch_server", *argv[2:], *patient]) as second:
        assert second.generate(TOKENS) == (384, expected(TOKENS))
        assert "kvpool backend: local (the default). The pool is in the node server at" in second.log
        wait_until(lambda: traffic()["requests"] == 3, "the report", 20)
        assert kvpool("status", "--json").json["token_hit_rate"] == pytest.approx(384 / 900)
        (prompt_file := tmp_path / "prompt.json").write_text(json.dumps(TOKENS))
        assert kvpool("lookup", prompt_file, "--json").json["tokens"] == 384
        _, explained, _ = (kvpool(*line.split()[1:]).out for line in commands.splitlines())
        assert re.search(r"engine +SGLang", explained)
        assert second.generate(TOKENS) == (0, expected(TOKENS))

        assert second.generate(TOKENS) == (384, expected(TOKENS))
        second.ask("/hicache/storage-backend/clear")
        assert second.generate(TOKENS) == (0, expected(TOKENS))


def test_any_parallel_sizes_page_size_and_layout_share(pool, expected):
    legacy = {"interface_v1": 0, "hicache_storage_pass_prefix_keys": True}
    with start(pool, tp_size=2, settings=legacy) as wide:
        assert computed(wide, TOKENS) == expected(TOKENS)
        with start(pool, hicache_mem_layout="layer_first", hicache_host_memory_mode="buffer_only") as narrow:
            assert hit(narrow, TOKENS) == (384, expected(TOKENS))
            computed(narrow, OTHER)
        assert hit(wide, OTHER) == (384, expected(OTHER))
        with start(pool, page_size=None, settings={"interface_v1": 1}) as default:
            assert "With --page-size 1," in default.log
            assert hit(default, TOKENS) == (384, expected(TOKENS))
            computed(default, THIRD)
            assert hit(default, THIRD) == (399, expected(THIRD))
        assert hit(wide, THIRD) == (384, expected(THIRD))
    with start(pool, pp_size=2) as staged:
        assert hit(staged, TOKENS) == (384, expected(TOKENS))
        computed(staged, FOURTH)
        assert hit(staged, FOURTH) == (384, expected(FOURTH))


def test_data_parallel_replicas_share(pool, expected):
    with start(pool, dp_size=2) as engine:
        assert computed(engine, TOKENS, routed_dp_rank=0) == expected(TOKENS)
        assert hit(engine, TOKENS, routed_dp_rank=1) == (384, expected(TOKENS))


def test_a_hit_goes_on_from_the_engines_own_prefix_and_an_answer_is_pooled_too(pool, expected):
    with start(pool, page_size=16, enable_metrics=True, disable_overlap_schedule=False) as engine:
        engine.generate(TOKENS[:100])
        question = TOKENS + THIRD[:12]
        conversation = question + computed(engine, question) + OTHER[:40]
        engine.generate(TOKENS[:100])
        assert hit(engine, conversation) == (416 - 96, expected(conversation))


def test_mla_is_stored_once_and_read_at_another_tp_size(pool, tmp_path):
    def attend_to_the_latent():
        """SGLang's usual prefill expands the latent, which its attention for a CPU cannot take."""
        from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

        handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)

    # On a CPU, SGLang runs MLA only with YaRN, which the real models have too.
    rope = json.loads((checkpoint("mla") / "config.json").read_text())["rope_parameters"]
    rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    model = changed("mla", tmp_path, rope_parameters=rope)
    with start(pool, model, tp_size=2, prepare=attend_to_the_latent) as wide:
        answer = computed(wide, TOKENS)
    (stored,) = (each for each in pool.status()["namespaces"].values() if each["objects"] >= 6)
    assert stored["objects"] == 6
    direct = {"hicache_mem_layout": "page_first_direct", "hicache_io_backend": "direct"}
    with start(pool, model, prepare=attend_to_the_latent, **direct) as narrow:
        assert hit(narrow, TOKENS) == (384, answer)


@pytest.mark.parametrize("packed", [False, True], ids=["own host pool", "in the model's, as with MTP"])
def test_a_drafters_kv_is_pooled_with_the_models(pool, expected, tmp_path, packed):
    """It stops at the first token, since SGLang has no kernels to verify a draft on a CPU.

    No output depends on the drafter's KV, so it compares the drafter's logits."""

    def note_the_drafters_logits():
        from sglang.srt.models.llama_eagle import LlamaForCausalLMEagle
        from sglang.srt.speculative.draft_utils import DraftBackendFactory

        from kvpool.sglang.engine import wrap

        def note(forward, *arguments, **keywords):
            output = forward(*arguments, **keywords)
            (tmp_path / f"{os.getpid()}").write_text(json.dumps(output.next_token_logits[-1].tolist()))
            (tmp_path / f"{os.getpid()}").replace(logits)
            return output

        DraftBackendFactory.create_draft_extend_backend = lambda _: None  # It then uses the model's kind.
        wrap(LlamaForCausalLMEagle, "forward", note)

    logits = tmp_path / "logits.json"
    changes = {"architectures": ["LlamaForCausalLMEagle"]} | (
        {"num_nextn_predict_layers": 1} if packed else {}
    )
    model = changed("eagle", tmp_path, **changes)
    add_tensors(model / "model.safetensors", {"fc.bias": np.zeros(128)})  # SGLang would leave it random.
    drafter = {"algorithm": "EAGLE", "draft_model_path": str(model)}
    drafter |= {"num_steps": 1, "eagle_topk": 1, "num_draft_tokens": 2}
    arguments = {f"speculative_{name}": value for name, value in drafter.items()}
    with start(pool, prepare=note_the_drafters_logits, tp_size=2, **arguments) as wide:
        assert computed(wide, TOKENS, max_tokens=1) == expected(TOKENS)[:1]
        assert ("Allocating draft hierarchical KV host pool" in wide.log) != packed
    drafted = json.loads(logits.read_text())
    logits.unlink()
    with start(pool, prepare=note_the_drafters_logits, **arguments) as narrow:
        assert hit(narrow, TOKENS, max_tokens=1) == (384, expected(TOKENS)[:1])
        assert json.loads(logits.read_text()) == pytest.approx(drafted, abs=1e-4)
        # The drafter's last entry in a page depends on the next page's first token.
        turned = TOKENS[:384] + OTHER[:16]
        assert hit(narrow, turned, max_tokens=1) == (320, expected(turned)[:1])
        kvpool("clear", "--all", "--yes", "-c", pool.config)
        assert all(each["used"] < 2**14 for each in pool.status()["namespaces"].values())


def turn_keys():
    """Plants a fault: a RoPE that pairs the channels in another way."""
    from sglang.srt.models import llama

    get_rope = llama.get_rope
    llama.get_rope = lambda *arguments, **keywords: get_rope(
        *arguments, **keywords | {"is_neox_style": False}
    )


def test_vllm_and_sglang_share_once_either_has_compared_their_kv(pool, expected):
    def explain():
        return kvpool("explain", "-c", pool.config).out

    settings = connector(config=str(pool.config), byte_format="canonical", chunk_tokens=128)
    with Engine(kv_transfer_config=settings) as vllm, start(pool, tp_size=2) as sglang:
        saved(vllm, TOKENS)
        assert "has not been compared yet" in explain()
        assert computed(sglang, TOKENS) == expected(TOKENS)
        assert " share. Their KV has been compared" in explain()
        assert hit(sglang, saved(vllm, OTHER)) == (384, expected(OTHER))
        computed(sglang, THIRD, cache_salt="team")
        assert vllm.generate({"prompt_token_ids": THIRD, "cache_salt": "team"}).pooled == 384
        check(vllm.generate(THIRD), 0, THIRD)

        with start(pool, prepare=turn_keys) as faulty:
            assert computed(faulty, saved(vllm, FOURTH)) != expected(FOURTH)
            assert "so the two stay apart" in faulty.log
            computed(faulty, tokens := prompt(400, 9))
            check(vllm.generate(tokens), 0, tokens)

        with start(pool, model_impl="sglang", prepare=patch_attention) as patched:
            computed(patched, tokens := prompt(400, 10))
            check(vllm.generate(tokens), 0, tokens)
            vllm.drain()
            assert vllm.metric("vllm:kvpool_comparisons", verdict="match") == 1
            computed(patched, tokens := prompt(400, 11))
            check(vllm.generate(tokens), 384, tokens)
            assert hit(patched, OTHER) == (384, expected(OTHER))


def patch_attention():
    """Other code, with the same meaning."""
    from sglang.srt.models.llama import LlamaAttention

    forward = LlamaAttention.forward
    LlamaAttention.forward = lambda *arguments, **keywords: forward(*arguments, **keywords)


def test_no_kv_outlives_its_weights(pool, expected, tmp_path):
    def update_one_tensor(child):
        import torch

        changed = [("model.layers.0.input_layernorm.weight", torch.full([128], 2.0))]
        child.engine.begin_weight_update()
        assert child.engine.update_weights_from_tensor(changed, flush_cache=False)[0]
        child.engine.end_weight_update()

    model = Path(shutil.copytree(checkpoint("llama"), tmp_path / "model"))
    with start(pool, model) as engine:
        assert computed(engine, TOKENS) == expected(TOKENS)
        assert engine.call("update_weights_from_disk", str(checkpoint("llama", 1)))[0]
        updated = computed(engine, TOKENS)
        assert updated != expected(TOKENS)
        assert hit(engine, TOKENS) == (384, updated)

        # SGLang goes on from its old KV here, so nothing that it computes may reach the pool.
        engine.generate(OTHER[:200])
        engine.execute(update_one_tensor)
        mixed = computed(engine, OTHER)
        assert "POST /flush_cache ends that" in engine.log
        clean = computed(engine, OTHER)
        assert clean != mixed
        assert hit(engine, OTHER) == (384, clean)
        computed(engine, TOKENS)

        assert engine.call("update_weights_from_disk", str(model))[0]
        assert hit(engine, TOKENS) == (384, expected(TOKENS))
    shutil.copy(checkpoint("llama", 1) / "model.safetensors", model)
    with start(pool, model) as redeployed:
        assert computed(redeployed, TOKENS) == updated


def test_a_setting_that_changes_kv_keeps_engines_apart(pool):
    override = {"json_model_override_args": '{"rms_norm_eps": 0.1}'}
    for arguments in {}, override, {"dtype": "bfloat16"}, {"env": {"SGLANG_ROPE_CACHE_FP32": "1"}}:
        with start(pool, **arguments) as engine:
            answer = computed(engine, TOKENS)
            assert hit(engine, TOKENS) == (384, answer)
    causes = kvpool("explain", "-c", pool.config).out.partition("cannot share:")[2]
    assert all(each in causes for each in ("model_config", "dtype", "ROPE_CACHE_FP32"))


def test_an_audit_removes_wrong_kv(pool, expected):
    with start(pool, prepare=damage_a_weight) as faulty:
        assert computed(faulty, TOKENS) != expected(TOKENS)
    with start(pool, settings={"audit_fraction": 1}) as engine:
        assert computed(engine, TOKENS) == expected(TOKENS)
        assert "An audit has found KV in the pool that differs" in engine.log
    with start(pool) as engine:
        assert hit(engine, TOKENS) == (384, expected(TOKENS))


def damage_a_weight():
    """Plants a fault that leaves the namespace as it is, as a faulty device would."""
    from sglang.srt.models.llama import LlamaForCausalLM

    from kvpool.sglang.engine import wrap

    def load_wrongly(load, model, *arguments):
        load(model, *arguments)
        model.model.layers[0].input_layernorm.weight.data.neg_()

    wrap(LlamaForCausalLM, "load_weights", load_wrongly)


def test_salts_extra_keys_and_adapters_stay_apart_and_a_tenant_can_be_erased(pool, expected, tmp_path):
    def with_adapters(*paths, **arguments):
        lora = {"lora_paths": list(paths), "lora_backend": "torch_native", "enable_lora": True}
        return start(pool, **lora | arguments)

    def hold_saves():
        """A slow store, for as long as the file exists."""
        from kvpool.sglang import KVPoolStorage
        from kvpool.sglang.engine import wrap

        def when_free(save, *arguments):
            if held.exists():
                held.write_text("a save waits")
            wait_until(lambda: not held.exists())
            return save(*arguments)

        wrap(KVPoolStorage, "batch_set_v1", when_free)

    def write_adapter(name, seed):
        """SGLang ignores the weights for K and V of an adapter that has none for Q."""
        path = Path(shutil.copytree(checkpoint("lora", seed), tmp_path / name, dirs_exist_ok=True))
        zeros = {
            f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{half}.weight": np.zeros(shape)
            for layer in range(4)
            for half, shape in (("A", (8, 128)), ("B", (128, 8)))
        }
        add_tensors(path / "adapter_model.safetensors", zeros)
        return path

    held, adapter = tmp_path / "held", write_adapter("adapter", 0)
    kinds = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {"lora_path": "x"}]
    with with_adapters(f"x={adapter}", prepare=hold_saves) as engine:
        answers = [computed(engine, TOKENS, **kind) for kind in kinds]
        assert answers[0] == expected(TOKENS) != answers[-1]
        kvpool("clear", "--tenant", "a", "--yes", "-c", pool.config)
        hits = [384, 0, 384, 384, 384]
        assert [hit(engine, TOKENS, **kind) for kind in kinds] == list(zip(hits, answers, strict=True))

        held.touch()
        engine.generate(THIRD, cache_salt="a")
        wait_until(held.read_text, "a save that waits")
        kvpool("clear", "--tenant", "a", "--yes", "-c", pool.config)
        time.sleep(NEAR_POLL_SECONDS)
        held.unlink()
        engine.forget()
        computed(engine, THIRD, cache_salt="a")
        assert hit(engine, THIRD, cache_salt="a") == (384, expected(THIRD))

    write_adapter("adapter", 1)
    with with_adapters(f"x={adapter}", hicache_write_policy="write_through_selective") as engine:
        assert computed(engine, TOKENS, lora_path="x") != answers[-1]
        copy = str(write_adapter("copy", 0))
        assert engine.execute(lambda child: child.engine.load_lora_adapter("y", copy).success)
        assert hit(engine, TOKENS, lora_path="y") == (384, answers[-1])

        # Under this policy, SGLang saves a prefix at its second use.
        engine.generate(OTHER, cache_salt="b")
        kvpool("clear", "--tenant", "b", "--yes", "-c", pool.config)
        wait_until(lambda: engine.generate(OTHER, cache_salt="b") and "before `kvpool clear`" in engine.log)
        engine.forget()
        assert engine.generate(OTHER, cache_salt="b").pooled == 0
        computed(engine, OTHER, cache_salt="b")
        assert hit(engine, OTHER, cache_salt="b") == (384, expected(OTHER))


def test_a_batch_of_chats_comes_back_from_a_disk_tier(tmp_path):
    def chat(engine, texts):
        def generate(child):
            greedy = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
            return [
                ((each["meta_info"]["cached_tokens_details"] or {}).get("storage", 0), each["text"])
                for each in child.engine.generate(texts, greedy)
            ]

        return zip(*engine.execute(generate), strict=True)

    questions = [" ".join(f"w{token}" for token in each[:300]) for each in (TOKENS, OTHER, THIRD, FOURTH)]
    options = {"skip_tokenizer_init": False, "chunked_prefill_size": 128}
    disk = {"path": str(tmp_path / "disk"), "capacity": "256MiB"}
    with node_server(local={"tiers": ["disk"]}, disk=disk) as pool:
        with start(pool, **options) as first:
            pooled, answers = chat(first, questions)
            assert pooled == (0,) * 4
            first.forget()
        pool.stop()
        pool.start()
        turns = [f"{each} {answer} w7 w8" for each, answer in zip(questions, answers, strict=True)]
        with SGLang(disable_radix_cache=True, **options) as plain, start(pool, **options) as second:
            (_, wanted), (pooled, found) = chat(plain, turns), chat(second, turns)
            assert (pooled, found) == ((320,) * 4, wanted)


def test_engines_share_through_valkey_and_outlive_it(expected):
    with private_network(), Valkey() as server:
        settings = storage(backend="valkey", valkey={"url": server.url}, local={})
        with SGLang("llama", settings, tp_size=2) as wide:
            assert computed(wide, TOKENS) == expected(TOKENS)
        with SGLang("llama", settings) as narrow:
            assert hit(narrow, TOKENS) == (384, expected(TOKENS))
            server.kill()
            assert computed(narrow, TOKENS) == expected(TOKENS)
            server.start()
            wait_until(lambda: hit(narrow, TOKENS) == (384, expected(TOKENS)), "a hit in the new server")
            assert "Traceback" not in narrow.log


def test_a_killed_frozen_or_full_node_server_costs_a_recompute(expected):
    prompts = [prompt(400, seed) for seed in range(20, 26)]
    answers = list(map(expected, prompts))

    def serve_all(during=lambda: None):
        engine.enqueue(prompts)
        during()
        found = engine.result()
        engine.forget()
        assert [each.tokens for each in found] == answers
        return sum(each.pooled for each in found)

    with node_server() as pool, start(pool, settings={"timeout": 1, "lookup_timeout": 1}) as engine:
        wait_until(lambda: serve_all() == 6 * 384, "all to hit")
        pool.freeze()
        assert serve_all() == 0
        pool.thaw()
        wait_until(lambda: serve_all() == 6 * 384, "all to hit again")
        serve_all(during=pool.kill)
        assert serve_all() == 0
        pool.settings["local"]["memory"] = "2MiB"
        pool.config.write_text(json.dumps(pool.settings))
        pool.start()
        assert 0 < wait_until(serve_all, "a hit in the small pool") < 6 * 384
        assert "Traceback" not in engine.log


@pytest.mark.parametrize(
    ("model", "arguments", "remedy"),
    [
        ("llama", {"hicache_write_policy": "write_back"}, "write_through and"),
        ("window", {}, "--disable-hybrid-swa-memory"),
        (
            "mamba",  # By default, SGLang would give its states most of the machine's memory.
            {"mamba_radix_cache_strategy": "no_buffer", "page_size": 1, "max_mamba_cache_size": 16},
            "serve the model with vLLM",
        ),
    ],
)
def test_what_cannot_work_stops_the_start_with_the_remedy(model, arguments, remedy):
    with node_server(max_age="1d") as pool, pytest.raises(EngineError) as failure:
        start(pool, model, **arguments)
    assert remedy in "".join(re.findall(r"kvpool\.errors\..*", failure.value.log))


def test_a_sliding_window_model_hits_with_the_remedy(pool):
    with start(pool, "window", disable_hybrid_swa_memory=True) as engine:
        answer = computed(engine, TOKENS)
        assert hit(engine, TOKENS) == (384, answer)

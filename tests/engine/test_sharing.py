"""Real engines that differ in one thing share, at once or after their KV has been compared."""

import shutil

import pytest
import torch

from kvpool import Pool
from kvpool.errors import ConfigError
from kvpool.remote.header import HEADER_BYTES, seal
from tests.compat.releases import on
from tests.engine.test_adapters import LORA, adapter
from tests.engine.test_media import about
from tests.ops.commands import config_file, kvpool
from tests.support.disk import stored_objects
from tests.support.harness import Engine, check, checkpoint, connector, prompt, reference, saved

pytestmark = pytest.mark.engine

TOKENS, OTHER, THIRD = (prompt(200, seed) for seed in range(3))


@pytest.fixture
def disk(tmp_path):
    return {"backend": "disk", "disk": {"path": str(tmp_path / "pool")}, "staging_memory": "16MiB"}


@pytest.fixture
def start(disk):
    """Makes engines whose pages are canonical, as they are on a GPU."""

    def engine(model="llama", settings=(), **arguments):
        pool = connector(**{"byte_format": "canonical"} | disk | dict(settings))
        return Engine(model, kv_transfer_config=pool, **arguments)

    return engine


@pytest.fixture
def explain(disk, tmp_path):
    return lambda *options: kvpool("explain", *options, "-c", config_file(tmp_path, **disk))


def verdicts(engine):
    return [engine.metric("vllm:kvpool_comparisons", verdict=each) for each in ("match", "mismatch")]


@pytest.mark.parametrize(
    ("change", "hit"),
    [
        ({"block_size": 32}, 192),
        ({"block_size": 128}, 128),
        ({"pipeline_parallel_size": 2}, 192),
        ({"prefix_caching_hash_algo": "xxhash"}, 192),
        ({"prefix_caching_hash_algo": "sha256_cbor", "env": {"PYTHONHASHSEED": "7"}}, 192),
    ],
    ids=str,
)
def test_a_setting_that_does_not_change_the_kv_does_not_matter(start, change, hit):
    with start() as usual, start(**change) as other:
        check(other.generate(saved(usual, TOKENS)), hit, TOKENS)
        check(usual.generate(saved(other, OTHER)), hit, OTHER)
        assert verdicts(usual) == verdicts(other) == [0, 0]


def test_mamba_state_is_shared_across_a_pipeline_split_and_a_harmless_additional_config(start):
    with start("mamba", pipeline_parallel_size=2, additional_config={"enable_cpu_binding": False}) as writer:
        saved(writer, TOKENS)
    with start("mamba") as reader:
        check(reader.generate(TOKENS), 192, TOKENS, "mamba")


def test_images_hit_from_another_path_and_only_they_follow_the_media_settings(start, tmp_path):
    with start("llava") as writer:
        writer.generate_all([about("red"), TOKENS])
    with start(shutil.copytree(checkpoint("llava"), tmp_path / "copy")) as copy:
        check(copy.generate(about("blue")), 0, about("blue"), "llava")
        hit = copy.generate(about("red"))
        assert hit.pooled > 0 and hit.tokens == reference("llava", about("red"))
    with start("llava", media_io_kwargs={"video": {"num_frames": 3}}) as other:
        assert [other.generate(each).pooled for each in (about("red"), TOKENS)] == [0, 192]
    with start("llava", language_model_only=True) as text_only:
        check(text_only.generate(TOKENS), 192, TOKENS, "llava")


@pytest.mark.parametrize("family", ["llama", "mla", "mamba"])
def test_an_upgrade_of_vllm_hits_after_one_comparison_that_the_fleet_shares(start, explain, family):
    with start(family, **on("0.34.0")) as old:
        old.generate_all([TOKENS, OTHER], max_tokens=1)
        with start(family) as new:
            assert "has not been compared yet" in explain().out
            check(new.generate(TOKENS), 0, TOKENS, family)
            new.forget()
            check(new.generate(OTHER), 192, OTHER, family)
            assert verdicts(new) == [1, 0]
            saved(new, THIRD)
        check(old.generate(THIRD), 192, THIRD, family)
        assert verdicts(old) == [0, 0]
    assert "share. Their KV has been compared." in explain().out


def test_adapters_and_images_each_need_a_comparison_of_their_own_after_an_upgrade(start):
    lora, questions = adapter(checkpoint("lora")), [about("red"), about("blue")]
    for model, arguments, prompts, options in [
        ("llama", LORA, [TOKENS, OTHER], {"lora": lora}),
        ("llava", {}, questions, {}),
    ]:
        with start(model, **arguments, **on("0.34.0")) as old:
            old.generate(THIRD)
            expected = [old.generate(each, **options).tokens for each in prompts]
        with start(model, **arguments) as new:
            saved(new, THIRD)
            saved(new, prompts[0], **options)
            hit = new.generate(prompts[1], **options)
            assert hit.pooled >= 128 and (hit.tokens, verdicts(new)) == (expected[1], [2, 0])


def assert_apart(start, explain, first, second, cause):
    """Neither of two engines is served the other's KV, each is served its own, and `explain` says why."""
    with start(**first) as one, start(**second) as other:
        one.generate_all([TOKENS, OTHER], max_tokens=1)
        one.drain()
        answers = []
        for tokens in TOKENS, OTHER, TOKENS:
            answers.append(other.generate(tokens))
            other.forget()
        assert [each.pooled for each in answers] == [0, 0, 192] and answers[0].tokens == answers[2].tokens
        assert one.generate(saved(other, THIRD)).pooled == 0
        assert (verdicts(one), verdicts(other)) == ([0, 0], [0, 1])
    (pair,) = explain("--json").json["pairs"]
    assert [each["fact"] for each in pair["differences"]] == ["comparison", cause]
    assert "Their KV has been compared, and differs." in explain().out


def test_deepseeks_own_model_and_the_transformers_one_stay_apart(start, explain):
    native = {"model": "deepseek_v3"}
    assert_apart(start, explain, native, native | {"model_impl": "transformers"}, "model_class")


def interleave_rope():
    """Reorders the channels of Q and K alike. The model's output stays the same, and its cache does not."""
    from transformers.models.llama import modeling_llama

    rotate = modeling_llama.apply_rotary_pos_emb

    def interleaved(*arguments, **options):
        return tuple(each.unflatten(-1, (2, -1)).mT.flatten(-2) for each in rotate(*arguments, **options))

    modeling_llama.apply_rotary_pos_emb = interleaved


def test_a_change_of_rope_order_that_no_setting_reveals_keeps_engines_apart(start, explain):
    assert_apart(start, explain, {}, {"prepare": interleave_rope}, "model_code")


def test_an_audit_removes_a_wrong_object_that_has_a_good_checksum(start, tmp_path):
    with start(settings={"audit_fraction": 1}) as auditor:
        saved(auditor, saved(auditor, TOKENS))
        counts = "vllm:kvpool_audited_tokens", "vllm:kvpool_audit_mismatches"
        assert [auditor.metric(each) for each in counts] == [192, 0]
        objects = stored_objects(tmp_path / "pool")
        one, other = sorted(key for key, stored in objects.items() if stored.size > 10000)[::5]
        wrong = bytearray(objects[one].read()[:HEADER_BYTES] + objects[other].read()[HEADER_BYTES:])
        seal(one, memoryview(wrong))
        objects[one].write(wrong)
        check(auditor.generate(TOKENS), 0, TOKENS)
        auditor.drain()
        assert [auditor.metric(each) for each in counts] == [384, 1]
        assert one not in stored_objects(tmp_path / "pool")
    with start() as engine:
        assert engine.generate(TOKENS).tokens == reference("llama", TOKENS)
        engine.forget()
        check(engine.generate(TOKENS), 192, TOKENS)


# The Python API.


def computed_by_transformers(family, tokens, block):
    """The model's KV as one pair of K and V for each layer, in blocks that lie in order."""
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(checkpoint(family), dtype=torch.float32)
    with torch.no_grad():
        model(torch.tensor([tokens[:192]]), cache=(cache := DynamicCache()))
    return [
        [
            each[0].unflatten(1, (-1, block)).transpose(0, 1).contiguous()
            for each in (layer.keys, layer.values)
        ]
        for layer in cache.layers
    ]


@pytest.mark.parametrize(
    ("family", "block", "stages"), [("llama", 32, 1), ("llama", 96, 2), ("window", 16, 1)]
)
def test_the_python_api_reads_what_an_engine_stored_and_the_engine_what_it_stored(
    start, disk, family, block, stages
):
    expected, blocks = computed_by_transformers(family, TOKENS, block), range(192 // block)
    layers = [[torch.zeros_like(each) for each in layer] for layer in expected]
    with start(family, pipeline_parallel_size=stages) as engine, Pool(disk | {"timeout": 30}) as pool:
        saved(engine, {"prompt_token_ids": TOKENS, "cache_salt": "acme"})
        pool.register(layers, checkpoint=checkpoint(family))
        assert [pool.lookup(TOKENS, salt=salt) for salt in (None, "other", "acme")] == [0, 0, 192]
        assert pool.load(TOKENS, blocks, salt="acme") == 192
        torch.testing.assert_close(layers[-1], expected[-1], atol=1e-3, rtol=1e-3)

        for layer, computed in zip(layers, computed_by_transformers(family, OTHER, block), strict=True):
            for ours, theirs in zip(layer, computed, strict=True):
                ours.copy_(theirs)
        assert pool.save(OTHER, blocks) == 192
        check(engine.generate(OTHER), 192, OTHER, family)

        pool.remove(TOKENS, salt="acme")
        assert engine.generate({"prompt_token_ids": TOKENS, "cache_salt": "acme"}).pooled == 0


def test_the_python_api_saves_no_window_that_its_load_has_left_unfilled(start, disk):
    tokens = prompt(520)
    with start("window", {"window_interval": 1}) as engine, Pool(disk | {"timeout": 30}) as pool:
        saved(engine, tokens)
        pool.register([torch.ones(4, 2, 128, 64) for _ in range(4)], checkpoint=checkpoint("window"))
        assert pool.load(tokens, range(4)) == pool.save(tokens, range(4)) == 512
    with start("window", block_size=128) as engine:
        check(engine.generate(tokens[:300]), 256, tokens[:300], "window")


def test_the_python_api_takes_a_namespace_and_says_why_tensors_do_not_fit_one(start, disk, explain):
    def register(layers=4, heads=2, dtype=torch.float32, **name):
        with Pool(disk | {"timeout": 30}) as pool:
            pool.register([torch.zeros(16, heads, 16, 64, dtype=dtype) for _ in range(layers)], **name)
            return pool.lookup(TOKENS)

    with pytest.raises(ConfigError, match="No engine has recorded the checkpoint"):
        register(checkpoint=checkpoint("llama"))
    with start(settings={"byte_format": "opaque"}) as engine:
        saved(engine, TOKENS)
    with pytest.raises(ConfigError, match="has opaque pages"):
        register(checkpoint=checkpoint("llama"))
    with start() as engine:
        saved(engine, TOKENS)
    (name,) = [
        each["id"]
        for each in explain("--json").json["namespaces"]
        if "canonical" in each["facts"]["byte_format"]
    ]
    assert register(namespace=name[:8]) == register(checkpoint=checkpoint("llama")) == 192
    for change, message in [
        ({"layers": 3}, "has 4 layers"),
        ({"heads": 1}, "has 2 heads"),
        ({"dtype": torch.int32}, "bytes of float32"),
        ({"model": "mine"}, "needs a model's name"),
    ]:
        with pytest.raises(ConfigError, match=message):
            register(namespace=name, **change)
    for path, message in (
        (checkpoint("llama", seed=1), "No engine has recorded"),
        ("absent", "must be the directory"),
    ):
        with pytest.raises(ConfigError, match=message):
            register(checkpoint=path)

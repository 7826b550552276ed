"""Media items are known by their content, whatever vLLM calls them."""

import base64
import io
import json

import pytest
from PIL import Image

from tests.encoder.instances import ec_connector
from tests.support.harness import Engine, Server, check, connector, prompt, reference, saved

pytestmark = pytest.mark.engine

COUNTED = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
"""With these, as in vllm-ascend's tutorials, vLLM names media by a counter."""
PREFIX = "vllm:kvpool_encoder_"


def words(count, seed=0):
    return " ".join(f"w{token}" for token in prompt(count, seed))


def about(colour, before="", uuid=None, **fields):
    question = {"prompt": f"{before} <image> {words(130)}", **fields}
    question["multi_modal_data"] = {"image": Image.new("RGB", (56, 56), colour)}
    return question | ({"multi_modal_uuids": {"image": [uuid]}} if uuid else {})


def ask(question, pooled, like=None, settings=None, **arguments):
    """Asks a new engine, and checks the hit and that the answer is that to `like`."""
    with Engine("llava", kv_transfer_config=connector(**settings or {}), **arguments) as engine:
        check(engine.generate(question), pooled, like or question, "llava")


def test_the_colour_decides_the_answer():
    assert reference("llava", about("red")) != reference("llava", about("blue"))


@pytest.mark.parametrize(
    ("flags", "fields"),
    [({}, {}), (COUNTED, {}), (COUNTED, {"mm_processor_kwargs": {"do_rescale": True}})],
    ids=["hashed", "counted", "counted and then hashed with arguments"],
)
def test_each_image_gets_its_own_answer_and_hits_on_its_own_kv(runtime_dir, flags, fields):
    for colour, pooled in ("red", 0), ("blue", 0), ("red", 128):
        ask(about(colour, **fields), pooled, **flags)


def test_counted_media_hit_at_any_count_and_their_text_is_shared_with_any_engine(runtime_dir):
    text, before = prompt(200), words(70, seed=1)
    with Engine("llava", kv_transfer_config=connector()) as usual:
        saved(usual, text)
        saved(usual, about("green", before))
    with Engine("llava", kv_transfer_config=connector(), **COUNTED) as engine:
        check(engine.generate(text), 192, text, "llava")
        for colour, pooled in ("red", 64), ("blue", 64), ("red", 192):
            check(engine.generate(about(colour, before)), pooled, about(colour, before), "llava")
            engine.drain()


def test_the_flags_of_the_tutorials_on_two_servers(runtime_dir):
    flags = ["--no-enable-prefix-caching", "--mm-processor-cache-gb", 0]
    flags += ["--kv-transfer-config", json.dumps(connector()), "--chat-template-content-format", "string"]

    def chat(server, colour):
        Image.new("RGB", (56, 56), colour).save(file := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": words(130)}]
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 8}
        template = {"chat_template": "{{ messages[0]['content'] }}", "return_token_ids": True}
        reply = server.post("/v1/chat/completions", body | template | {"ignore_eos": True})
        return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags += ["--trust-request-chat-template", "--enable-prompt-tokens-details"]
    red, blue = (reference("llava", about(colour)) for colour in ("red", "blue"))
    with Server("llava", *flags) as first:
        assert chat(first, "red") == (red, 0)
    with Server("llava", *flags) as second:
        assert [chat(second, "blue"), chat(second, "red")] == [(blue, 0), (red, 128)]


@pytest.mark.parametrize("flags", [{}, COUNTED], ids=["cached", "counted"])
def test_a_clients_uuid_is_trusted_across_engines_by_default(runtime_dir, flags):
    ask(about("red", uuid="picture"), 0, about("red"), **flags)
    ask(about("blue", uuid="picture"), 128, about("red"), **flags)


def test_a_setting_keys_media_by_content_whatever_their_uuid(runtime_dir):
    ask(about("red", uuid="picture"), 0, about("red"))
    for colour, uuid, pooled in ("blue", "picture", 0), ("red", "picture", 0), ("blue", "another", 128):
        ask(about(colour, uuid=uuid), pooled, about(colour), {"trust_media_uuids": False})


def test_a_uuid_that_is_reused_on_one_engine_poisons_no_content(runtime_dir):
    """vLLM answers the second request from its own caches, about the first image."""
    distrust = {"trust_media_uuids": False}
    with Engine("llava", kv_transfer_config=connector(**distrust), mm_processor_cache_gb=0) as engine:
        engine.generate(about("red", uuid="picture"))
        assert engine.generate(about("blue", uuid="picture")).cached == 144
        engine.generate(about("blue", "w9", uuid="picture"))
    ask(about("blue"), 0, settings=distrust)
    ask(about("blue", "w9"), 0, settings=distrust)


def encode(question, hits, like=None, settings=None, **arguments):
    """The same for the encoder cache."""
    with Engine("llava", ec_transfer_config=ec_connector("ec_both", **settings or {}), **arguments) as engine:
        tokens = engine.generate(question).tokens
        assert (engine.metric(PREFIX + "hits"), tokens) == (hits, reference("llava", like or question))


def test_the_encoder_cache_knows_counted_media_by_content(runtime_dir):
    for colour, hits in ("red", 0), ("blue", 0), ("red", 1):
        encode(about(colour), hits, **COUNTED)


def test_the_encoder_cache_trusts_a_uuid_unless_it_is_told_not_to(runtime_dir):
    encode(about("red", uuid="picture"), 0, about("red"))
    encode(about("blue", uuid="picture"), 1, about("red"))
    for hits in (0, 1):
        encode(about("blue", uuid="picture"), hits, about("blue"), {"trust_media_uuids": False})


@pytest.mark.parametrize("resets_encoder_cache", [False, True])
def test_after_an_update_replicas_share_only_what_the_new_encoder_made(runtime_dir, resets_encoder_cache):
    def retrain(model):
        model.multi_modal_projector.linear_2.weight.data.neg_()

    both = {"kv_transfer_config": connector(), "ec_transfer_config": ec_connector("ec_both")}
    with Engine("llava") as plain:
        plain.call("apply_model", retrain)
        expected = plain.generate(about("red")).tokens
    with Engine("llava", **both) as learner:
        learner.generate(about("red"))
        learner.forget()
        learner.call("apply_model", retrain)
        if resets_encoder_cache:
            learner.run(lambda llm: llm.llm_engine.reset_encoder_cache())
        assert (learner.generate(about("red")).tokens == expected) == resets_encoder_cache
    with Engine("llava", **both) as replica:
        replica.call("apply_model", retrain)
        output = replica.generate(about("red"))
        assert (output.pooled, output.tokens) == (128 * resets_encoder_cache, expected)
        replica.generate(about("red", "w9"))
        assert replica.metric(PREFIX + "hits") == resets_encoder_cache

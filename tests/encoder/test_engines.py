"""An encoder instance and its consumers, on real engines."""

import time

import pytest
import torch

from tests.encoder.instances import Instance, ec_connector
from tests.encoder.models import ROW_BYTES, about, adapter, image, sound, video
from tests.support.harness import connector, prompt, wait_until

pytestmark = pytest.mark.engine

GRID = {"image_grid_thw": torch.tensor([[1, 8, 8]])}
"""Stands for one image of 16 rows."""


@pytest.fixture(scope="module")
def producer():
    # On a GPU, vLLM names a device for a producer's processor and for no consumer's.
    with Instance(ec_connector("ec_producer"), mm_processor_kwargs={"device": "cpu"}) as instance:
        yield instance


@pytest.fixture(scope="module")
def consumer():
    with Instance(ec_connector("ec_consumer")) as instance:
        yield instance
        assert instance.states() <= {"resident"}


def words(count, seed=0):
    return " ".join(f"w{token}" for token in prompt(count, seed))


def test_a_consumer_gives_the_reference_output_and_never_encodes(producer, consumer):
    prompts = [about(image(1)), about(image(2)), about(image(3, 40), image(4, 8), image(3, 40))]
    prompts.append(about(video(1), modality="video"))
    producer.publish(*prompts)
    assert producer.take_encoded() == producer.count("saves") == 5
    for each in prompts:
        consumer.check(each, encoded=0)
    assert consumer.count("hits") == 5
    assert consumer.count("bytes", direction="load") == producer.count("bytes", direction="save") > 0
    assert len({tuple(consumer.expected(each)) for each in prompts}) == len(prompts)


def test_audio():
    one, other = (about(sound(seed), modality="audio") for seed in (1, 2))
    with (
        Instance(ec_connector("ec_producer"), "audio") as producer,
        Instance(ec_connector("ec_consumer", wait_timeout=0), "audio") as consumer,
    ):
        producer.publish(one)
        consumer.check(one, encoded=0)
        consumer.check(other, encoded=1)
        assert consumer.expected(one) != consumer.expected(other)


def test_requests_share_one_wait_for_a_late_producer_and_one_may_leave(producer, consumer):
    picture, loaded = image(10), consumer.count("bytes", direction="load")
    prompts = [about(picture, after=word) for word in ("w7", "w8", "w9")]
    consumer.enqueue(prompts, max_tokens=4)
    consumer.step(20)
    assert "waiting" in consumer.states()
    consumer.abort_first()

    def answer_text(llm):
        llm.enqueue("w5 w6 w7", use_tqdm=False)
        while not (ended := [output for output in llm.llm_engine.step() if output.finished]):
            pass
        return [output.prompt for output in ended]

    assert consumer.run(answer_text) == ["w5 w6 w7"]
    producer.publish(prompts[0])
    assert [output.tokens for output in consumer.finish()] == list(map(consumer.expected, prompts[1:]))
    assert consumer.take_encoded() == 0
    assert consumer.count("bytes", direction="load") - loaded == 16 * ROW_BYTES


def test_the_last_request_to_leave_ends_the_wait(consumer):
    consumer.enqueue([about(image(11))])
    consumer.step(2)
    assert "waiting" in consumer.states()
    consumer.abort_first()
    consumer.drain()
    assert "waiting" not in consumer.states()


def test_after_the_deadline_a_consumer_encodes_or_fails_that_request_alone(producer):
    sent, slow = about(image(20), ids=["sent"]), about(image(22), ids=["slow"])
    producer.publish(sent)
    with Instance(ec_connector("ec_consumer", wait_timeout=0.3)) as consumer:
        began = time.monotonic()
        consumer.check(about(image(21)), encoded=1)
        assert time.monotonic() - began >= 0.3
        assert consumer.count("misses", reason="expired") == 1

        lost, found = consumer.generate_all([about(GRID, ids=[id]) for id in ("lost", "sent")], max_tokens=4)
        assert (lost.finish_reason, lost.tokens) == ("error", [])
        assert (found.tokens, consumer.take_encoded()) == (consumer.expected(sent), 0)

        # This one's deadline passes while it is queued, and its encoding arrives before its turn.
        consumer.enqueue([about(GRID, ids=["slow"])], max_tokens=4)
        consumer.look_up_until(lambda states: "waiting" not in states)
        producer.publish(slow)
        assert consumer.finish()[0].tokens == consumer.expected(slow)


def test_any_identifier_round_trips_and_stays_inside_the_store(tmp_path):
    root = tmp_path / "deep" / "pool"
    ids = ["../x", str(tmp_path / "abs"), "x" * 5000, "x" * 4999 + "y", "a\0b\n", "画像"]
    prompts = [about(image(30 + n), ids=[id]) for n, id in enumerate(ids)]
    config = ec_connector("ec_both", backend="disk", disk={"path": str(root), "capacity": "64MiB"})
    with Instance(config) as engine:
        engine.publish(*prompts)
        assert engine.take_encoded() == len(ids)
    with Instance(config | {"ec_connector_module_path": "kvpool.connector"}) as engine:
        outputs = engine.generate_all(prompts, max_tokens=4)
        assert [output.tokens for output in outputs] == list(map(engine.expected, prompts))
        assert engine.take_encoded() == 0
    assert {path for path in tmp_path.rglob("*") if root not in path.parents} == {root, root.parent}


def test_one_identifier_for_unlike_items_takes_nothing_from_the_pool(producer):
    producer.publish(about(image(40, 8), ids=["twice"]))
    # The text between them puts the two items in different steps.
    text = about(image(0))["prompt"]
    both = about(image(41), image(40, 8), ids=["twice", "twice"]) | {"prompt": f"{text} {words(100)} {text}"}
    with Instance(ec_connector("ec_both"), max_num_batched_tokens=80, mm_processor_cache_gb=0) as engine:
        assert engine.generate(both).finish_reason == "error"  # As without a connector.
        assert (engine.count("hits"), engine.take_encoded()) == (0, 1)
        engine.check(about(image(42)), encoded=1)


def test_an_item_that_its_own_request_pushes_out_of_the_engine_comes_back(producer):
    """The engine's cache has 12 rows free. To fit the first item, vLLM evicts the second."""
    new, old, filler = image(50), image(51), about(*(image(52 + n, 60) for n in range(7)))
    producer.publish(about(new, old, ids=["new", "old"]), filler)
    limits = {"max_num_batched_tokens": 448, "limit_mm_per_prompt": {"video": 0}}
    with Instance(ec_connector("ec_consumer"), **limits) as consumer:
        consumer.check(about(old, ids=["old"]), encoded=0)
        consumer.check(filler, encoded=0)
        grids = {"image_grid_thw": GRID["image_grid_thw"].repeat(2, 1)}
        consumer.check(about(grids, ids=["new", "old"]), encoded=0, like=about(new, old))
        assert consumer.count("hits") == 1 + 7 + 2


def test_a_long_prompt_passes_through_a_small_budget_item_by_item(producer):
    pictures = [image(60 + n) for n in range(4)]
    long = about(*pictures) | {"prompt": " ".join([about(image(0), after=words(140))["prompt"]] * 4)}
    producer.publish(long)
    config = ec_connector("ec_consumer", resident_memory=20 * ROW_BYTES)
    with Instance(config, max_num_batched_tokens=64, async_scheduling=True) as consumer:
        consumer.check(long, encoded=0)
        assert consumer.held_bytes() == [16 * ROW_BYTES] == [consumer.count("resident_bytes")]
        too_large = about(image(65, 24))
        producer.publish(too_large)
        consumer.check(too_large, encoded=1)
        assert "Raise encoder.resident_memory" in consumer.log


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_exchange_with_one(producer, consumer, parallel):
    theirs, ours = (about(image(len(parallel) * 10 + n)) for n in range(2))
    producer.publish(theirs)
    with Instance(ec_connector("ec_both"), **{parallel: 2}) as two:
        two.check(theirs, encoded=0)
        two.check(ours, encoded=1)
        two.drain()
        assert two.held_bytes() == [16 * ROW_BYTES] * (2 if parallel.startswith("tensor") else 1)
        assert two.count("bytes", direction="save") == 16 * ROW_BYTES
    consumer.check(ours, encoded=0)


def test_with_the_kv_connector_and_identifiers_that_end_alike():
    """The image takes tokens 71 to 86, so one chunk of 64 lies before it."""
    red, blue = (
        about(image(seed), ids=[id], before=words(70), after=words(50, 1))
        for seed, id in ((70, "1111beef"), (71, "2222beef"))
    )
    moved = about(image(70), ids=["1111beef"], before=words(70), after=words(50, 2))
    both = {
        "config": ec_connector("ec_both"),
        "kv_transfer_config": connector(),
        "enable_prefix_caching": True,
    }

    def run(engine, prompt):
        output = engine.generate(prompt, max_tokens=4)
        assert output.tokens == engine.expected(prompt)
        engine.forget()
        return output.pooled, engine.take_encoded(), engine.count("hits")

    with Instance(**both) as first, Instance(**both) as second:
        assert run(first, red) == (0, 1, 0)
        assert run(second, blue) == (64, 1, 0)
        assert run(second, red) == (128, 0, 0)  # The KV covers the image, so its encoding is not loaded.
        assert run(second, moved) == (64, 0, 1)
        assert first.expected(red) != first.expected(blue)


def test_a_kv_hit_outlasts_the_wait_for_an_encoding(producer):
    text, late = words(70, 3), image(72)
    options = {"kv_transfer_config": connector(), "enable_prefix_caching": True}
    with Instance(ec_connector("ec_consumer"), **options) as consumer:
        consumer.generate(text)
        consumer.forget()
        consumer.enqueue([asked := about(late, before=text)], max_tokens=4)
        wait_until(lambda: consumer.step() or consumer.in_scheduler(_kv_is_offered), "the KV lookup")
        consumer.step(200)
        producer.publish(asked)
        [output] = consumer.finish()
        assert (output.pooled, consumer.take_encoded(), output.tokens) == (64, 0, consumer.expected(asked))


def _kv_is_offered(scheduler):
    return any(state.admission.offer for state in scheduler.connector.scheduler.requests.values())


def test_other_weights_share_nothing_whether_loaded_or_changed_in_place():
    one, other = (about(image(seed), ids=[f"weights-{seed}"]) for seed in (80, 81))

    def change(worker):
        worker.get_model().visual.merger.ln_q.weight.data.neg_()

    with Instance(ec_connector("ec_both")) as engine:
        engine.check(one, encoded=1)
        engine.drain()
        engine.reset()
        engine.check(one, encoded=0)
        engine.call("sleep")
        engine.enqueue([one], max_tokens=4)  # A check made now would read weights that are not there.
        engine.step(3)
        engine.call("collective_rpc", change)
        engine.call("wake_up")
        assert engine.finish()[0].tokens != engine.expected(one)
        engine.publish(other)
        assert engine.take_encoded() == 2
    with Instance(ec_connector("ec_both")) as engine:
        engine.check(other, encoded=1)
    with Instance(ec_connector("ec_both"), seed=1) as engine:
        engine.generate(one, max_tokens=1)
        assert engine.take_encoded() == 1


def test_a_producer_still_shares_after_a_reset(producer, consumer):
    producer.reset()
    producer.publish(about(image(90)))
    consumer.check(about(image(90)), encoded=0)


def test_an_adapter_of_the_encoder_is_known_by_its_content(tmp_path):
    lora, picture = {"lora_name": "a", "lora_int_id": 1, "lora_path": str(tmp_path)}, about(image(91))
    options = {"enable_lora": True, "enable_tower_connector_lora": True, "mm_processor_cache_gb": 0}
    options["worker_cls"] = "tests.encoder.lora_worker.Worker"

    def restart():
        with Instance(ec_connector("ec_both"), **options) as engine:
            return engine.generate(picture, lora=lora, max_tokens=4).tokens, engine.take_encoded()

    adapter(tmp_path, seed=1)
    (first, encoded), again = restart(), restart()
    assert (encoded, again) == (1, (first, 0))
    adapter(tmp_path, seed=2)
    other, encoded = restart()
    assert (encoded, other != first) == (1, True)


def test_a_crowd_without_media_gets_through_preemptions_and_a_tight_budget(producer):
    names = [f"crowd-{number}" for number in range(6)]
    full = [about(image(100 + n), ids=[name], after=words(11, n)) for n, name in enumerate(names)]
    producer.publish(*full)
    bare = [about(GRID, ids=[name], after=words(11, n)) for n, name in enumerate(names)]
    config = ec_connector("ec_consumer", resident_memory=32 * ROW_BYTES)
    small = {"num_gpu_blocks_override": 5, "max_model_len": 64, "async_scheduling": True}
    with Instance(config, **small) as consumer:
        outputs = consumer.generate_all(bare * 2, max_tokens=4)
        assert [output.tokens for output in outputs] == list(map(consumer.expected, full * 2))
        assert consumer.metric("vllm:num_preemptions") > 0
        assert (consumer.take_encoded(), consumer.states()) == (0, {"resident"})
        assert consumer.held_bytes() == [32 * ROW_BYTES]


def test_a_request_that_opts_out_neither_saves_nor_loads_its_encodings(producer, consumer):
    private, saves = about(image(71)), producer.count("saves")
    producer.take_encoded()
    producer.generate(private, max_tokens=1, extra_args={"lmcache.skip_save": "true"})
    producer.drain()
    assert (producer.take_encoded(), producer.count("saves")) == (1, saves)

    producer.publish(shared := about(image(72)))
    assert (producer.take_encoded(), producer.count("saves")) == (1, saves + 1)
    consumer.take_encoded()
    consumer.generate(shared, kv_transfer_params={"skip_load": True})
    assert consumer.take_encoded() == 1
    consumer.reset()
    consumer.check(shared, encoded=0)

"""The split deployment of the manual, with `vllm serve` and its configuration file."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.encoder.instances import PREFIX, ec_connector
from tests.encoder.models import about, image, model
from tests.support.harness import Server, reference, wait_until

pytestmark = pytest.mark.engine

CONFIG = Path(__file__).parents[2] / "configs" / "encoder-split.yaml"


def serve(role):
    config = ec_connector(role, config=str(CONFIG), backend="local", local={"memory": "64MiB"})
    return Server(model("vision"), "--ec-transfer-config", json.dumps(config), wait=False)


def chat(server, part, **body):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "w6"}]}]
    greedy = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    return server.post("/v1/chat/completions", greedy | {"messages": messages} | body)


def with_media(seed, **fields):
    image(seed).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}, **fields}


def test_an_encoder_server_hands_over_to_a_prefill_server():
    def check(reply, seed):
        expected = reference(model("vision"), about(image(seed), before=""), max_tokens=4)
        assert reply["choices"][0]["token_ids"] == expected

    with (
        serve("ec_producer") as encoder,
        serve("ec_consumer") as prefill,
        ThreadPoolExecutor() as pool,
    ):
        encoder.ready(), prefill.ready()
        early = pool.submit(chat, prefill, with_media(1))
        wait_until(lambda: prefill.metric("vllm:num_requests_waiting") or early.done(), "the request")
        chat(encoder, with_media(1))
        check(early.result(), 1)

        handed = chat(encoder, with_media(2, uuid="cat"))["ec_transfer_params"]
        [item] = handed.values()
        part = {"type": "image_embeds", "image_embeds": item["metadata"], "uuid": "cat"}
        check(chat(prefill, part, ec_transfer_params=handed), 2)
        wait_until(lambda: prefill.metric(f"{PREFIX}hits_total") == 2, "both hits to be counted")

"""The stock router in front of real servers, by the commands of docs/guides/routers.md."""

import json
import re
import secrets
import shlex
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.guide import PATIENT, Reader, blocks
from tests.support.harness import checkpoint, prompt, wait_until
from tests.support.node_server import node_server

pytestmark = pytest.mark.engine

PAGE = "guides/routers.md"
HITS, SAVED = "vllm:kvpool_hit_tokens_total", "vllm:kvpool_saved_tokens_total"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
WORDS = {"seq -s ' ' 300": "seq -s ' ' -f w%g 4 303"}
"""The tiny models know only the words w4, w5 and so on."""


class RouterReader(Reader):
    """Also starts the router, and gives the engine on each port the node server of its machine."""

    def __init__(self, directory):
        super().__init__(PAGE, directory, WORDS, MODEL=checkpoint("llama"))
        self.nodes, self._router = {}, None

    def run(self, commands):
        if commands.startswith("vllm serve"):
            for line in re.split(r"(?m)^(?=vllm serve)", commands)[1:]:
                node = self.nodes[re.search(r"--port (\d+)", line)[1]]
                super().run(f"KVPOOL_CONFIG={node.config} VLLM_SERVER_DEV_MODE=1 {line}")
        elif commands.startswith("vllm-router"):
            program, *flags = shlex.split(commands.replace("\\\n", ""))
            command = [Path(sys.executable).with_name(program), *flags]
            self._router = self.enter_context(servers.Server(command, servers.LOOPBACK, 30000))
        else:
            return super().run(commands)
        if self._router:
            wait_until_routed()
        return ""


def complete(tokens, url="http://127.0.0.1:30000", **body):
    """Returns the answer's text and its `cached_tokens`."""
    greedy = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}
    body = {"model": "MODEL", **greedy, **body, "prompt": tokens}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with OPENER.open(request, timeout=120) as response:
        text = response.read().decode()
    parts = [json.loads(each) for each in (re.findall(r"^data: (\{.*)", text, re.M) or [text])]
    answer = "".join(choice["text"] for part in parts for choice in part["choices"])
    return answer, (parts[-1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")


def computed(tokens, engine):
    """The answer with no cache at all: the salt is new, and the pool is left out."""
    options = {"cache_salt": secrets.token_hex(), "vllm_xargs": {"skip_save": 1, "skip_load": 1}}
    return complete(tokens, engine.url, **options)[0]


def wait_until_routed():
    def healthy():
        with OPENER.open("http://127.0.0.1:30000/workers", timeout=120) as response:
            return [each["is_healthy"] for each in json.load(response)["workers"]] == [True, True]

    wait_until(healthy, "the router to use both engines", 200)


@pytest.fixture
def reader(tmp_path):
    with RouterReader(tmp_path) as reader:
        yield reader


def test_six_of_six_prompts_go_to_the_node_that_has_them_after_a_reset_and_a_restart(reader):
    reader.nodes = {port: reader.enter_context(node_server(**PATIENT)) for port in ("8100", "8200")}
    reader.follow("Sending a prompt to the node that has it")
    empty, full = reader.engines.values()
    documents = [prompt(260, seed) for seed in range(6)]
    answers = [complete(each, full.url)[0] for each in documents]

    def all_hit():
        assert [complete(each) for each in documents] == [(answer, 256) for answer in answers]
        assert empty.metric("vllm:kvpool_lookup_tokens_total") == 0

    full.forget()
    all_hit()
    reader.follow("Checking that the router finds the pool")
    assert reader.answers[0] == reader.answers[1]
    all_hit()


def test_prefill_and_decode_report_true_reuse_and_keep_an_opt_out_through_a_restart(reader):
    node = reader.enter_context(node_server(**PATIENT, save_decode=True))
    reader.nodes = dict.fromkeys(("8100", "8200"), node)
    reader.follow(section := "Splitting prefill from decode")
    prefill, decode = reader.engines.values()

    streams = {"stream": True, "stream_options": {"include_usage": True}}
    for seed, options in enumerate(({}, streams)):
        expected = computed(tokens := prompt(600, seed), decode)
        before = decode.metric(HITS)
        assert complete(tokens, **options) == (expected, 0)
        wait_until(lambda before=before: decode.metric(HITS) == before + 576, "the hand-over", 10)
        assert complete(tokens, **options) == (expected, 592)

    # This router takes the figure from the prefill's answer itself. Others show the decode instance's.
    for cached in 0, 576:
        prefill.forget(), decode.forget()
        handed = prefill.generate(tokens := prompt(600, 2), max_tokens=1).kv_transfer_params
        for options in {}, streams:
            assert complete(tokens, decode.url, kv_transfer_params=handed, **options)[1] == cached

    objects = node.status()["objects"]
    opt_out = json.loads(blocks(PAGE, "A request's options")[0][1])
    for seed, xargs in enumerate((opt_out["vllm_xargs"], {"lmcache.skip_save": "true"}), 3):
        complete(prompt(127, seed), vllm_xargs=xargs, max_tokens=4)  # The answer ends a chunk.
    prefill.forget(), decode.forget()
    assert node.status()["objects"] == objects
    complete(prompt(127, 5), max_tokens=4)
    wait_until(lambda: decode.metric(SAVED) == 64, "the decode instance to save without the opt-out", 10)

    reader.run(blocks(PAGE, section)[0][1].rpartition("vllm serve")[0])  # The prefill instance restarts.
    assert complete(tokens := prompt(600, 0)) == (computed(tokens, decode), 576)

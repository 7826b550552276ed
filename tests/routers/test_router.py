"""The stock router in front of real servers, started with the commands of docs/guides/routers.md."""

import json
import re
import secrets
import shlex
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.harness import Server, checkpoint, prompt, wait_until
from tests.support.node_server import node_server

pytestmark = pytest.mark.engine

PAGE = (Path(__file__).parents[2] / "docs/guides/routers.md").read_text()
HITS, SAVED = "vllm:kvpool_hit_tokens_total", "vllm:kvpool_saved_tokens_total"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENT = dict.fromkeys(("timeout", "lookup_timeout", "handover_timeout"), 30) | {"decline_slow_hits": False}


def commands(number):
    block = re.findall(r"```bash\n(.*?)```", PAGE, re.S)[number].replace("MODEL", str(checkpoint("llama")))
    return [shlex.split(line) for line in block.replace("\\\n", "").splitlines()]


def serve(stack, command, node):
    server = Server("llama", *command[3:], env={"KVPOOL_CONFIG": node.config}, wait=False)
    server.url = f"http://127.0.0.1:{command[command.index('--port') + 1]}"
    return stack.enter_context(server)


def route(stack, command):
    program = Path(sys.executable).with_name(command[0])
    return stack.enter_context(servers.Server([program, *command[1:]], servers.LOOPBACK, 30000))


def complete(tokens, url="http://127.0.0.1:30000", **body):
    """Returns the answer's text and its `cached_tokens`."""
    greedy = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}
    body = {"model": str(checkpoint("llama")), **greedy, **body, "prompt": tokens}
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
def stack():
    with servers.private_network(), ExitStack() as stack:
        yield stack


def test_six_of_six_prompts_go_to_the_node_that_has_them_after_a_reset_and_a_restart(stack):
    *engine_commands, router_command = commands(0)
    nodes = [stack.enter_context(node_server(**PATIENT)) for _ in engine_commands]
    empty, full = [serve(stack, *pair) for pair in zip(engine_commands, nodes, strict=True)]
    empty.ready(), full.ready()
    route(stack, router_command)
    wait_until_routed()
    documents = [prompt(260, seed) for seed in range(6)]
    answers = [complete(each, full.url)[0] for each in documents]

    def all_hit_on(engine):
        before = engine.metric(HITS)
        assert [complete(each)[0] for each in documents] == answers
        assert empty.metric("vllm:kvpool_lookup_tokens_total") == 0
        wait_until(lambda: engine.metric(HITS) == before + 6 * 256, "six hits", 10)

    full.forget()
    all_hit_on(full)

    full.close()
    full = serve(stack, engine_commands[1], nodes[1]).ready()
    wait_until_routed()
    all_hit_on(full)


def test_prefill_and_decode_report_true_reuse_and_keep_an_opt_out_through_a_restart(stack):
    *engine_commands, router_command = commands(1)
    node = stack.enter_context(node_server(**PATIENT, save_decode=True))
    prefill, decode = [serve(stack, command, node) for command in engine_commands]
    prefill.ready(), decode.ready()
    route(stack, router_command)
    wait_until_routed()

    streams = {"stream": True, "stream_options": {"include_usage": True}}
    for seed, options in enumerate(({}, streams)):
        expected = computed(tokens := prompt(600, seed), decode)
        assert complete(tokens, **options) == (expected, 0)
        wait_until(lambda seed=seed: decode.metric(HITS) == (seed + 1) * 576, "the hand-over", 10)
        assert complete(tokens, **options) == (expected, 592)

    # This router takes the figure from the prefill's answer itself. Others show the decode instance's.
    for cached in 0, 576:
        prefill.forget(), decode.forget()
        handed = prefill.generate(tokens := prompt(600, 2), max_tokens=1).kv_transfer_params
        for options in {}, streams:
            assert complete(tokens, decode.url, kv_transfer_params=handed, **options)[1] == cached

    objects = node.status()["objects"]
    opt_out = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1])
    for seed, xargs in enumerate((opt_out["vllm_xargs"], {"lmcache.skip_save": "true"}), 3):
        complete(prompt(127, seed), vllm_xargs=xargs, max_tokens=4)  # The answer ends a chunk.
    prefill.forget(), decode.forget()
    assert node.status()["objects"] == objects
    complete(prompt(127, 5), max_tokens=4)
    wait_until(lambda: decode.metric(SAVED) == 64, "the decode instance to save without the opt-out", 10)

    prefill.close()
    prefill = serve(stack, engine_commands[0], node).ready()
    wait_until_routed()
    assert complete(tokens := prompt(600, 0)) == (computed(tokens, decode), 576)

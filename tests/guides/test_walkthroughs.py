"""The guides' commands, on real engines. The pages show each hit, and the tests add the right answers."""

import json
from pathlib import Path

import pytest

from tests.support.guide import Reader
from tests.support.harness import Engine, checkpoint, connector, reference, saved

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("runtime_dir")]

TOKENS, OTHER = list(range(4, 304)), list(range(400, 700))
REPLACE = {
    "seq -s ' ' 300": "seq -s ' ' -f w%g 4 303",  # The tiny models know only the words w4, w5 and so on.
    "~/": "./",
    "1GiB": "32MiB",
    "2GiB": "64MiB",
}


def reader_of(page, directory):
    return Reader(page, directory, REPLACE, MODEL=checkpoint("llama"), NEW_MODEL=checkpoint("llama", 1))


def answer(tokens, seed=0):
    """That of an engine with no cache."""
    return " ".join(f"w{token}" for token in reference(checkpoint("llama", seed), tokens))


def test_topology(tmp_path):
    with reader_of("guides/topology.md", tmp_path) as reader:
        reader.follow()
    assert reader.answers == [answer(TOKENS)] * 2


def test_rl_rollouts(tmp_path):
    with reader_of("guides/rl-rollouts.md", tmp_path) as reader:
        reader.follow()
        assert "The weights have changed" in reader.engines["8000"].log
    assert reader.answers == [answer(TOKENS, seed) for seed in (0, 1, 1)]


def as_an_earlier_vllm():
    import vllm

    vllm.__version__ = "0.34.0"


def save_and_ask_for(tokens, **options):
    """Pools a prompt, and makes it that of `request.json`."""
    with Engine(Path("MODEL"), kv_transfer_config=connector(config="kvpool.yaml"), **options) as engine:
        saved(engine, tokens)
    Path("request.json").write_text(json.dumps({"prompt": tokens, "max_tokens": 8, "temperature": 0}))


def test_single_node_and_each_upgrade_of_it(tmp_path):
    """Today's kvpool and vLLM stand in for their earlier releases. tests/released/test_upgrade.py and
    tests/engine/test_sharing.py run the real ones."""
    with reader_of("guides/single-node.md", tmp_path) as reader:
        reader.follow("Start the server")
        save_and_ask_for(TOKENS)
        reader.follow("Changing the settings")

        reader.page = "guides/troubleshooting.md"
        reader.follow("Check the set-up")

        reader.page = "guides/upgrade.md"
        reader.follow("Upgrade kvpool")
        save_and_ask_for(OTHER, prepare=as_an_earlier_vllm)
        reader.follow("Upgrade vLLM")
        reader.follow("Upgrade the model")

        reader.page = "guides/single-node.md"
        reader.follow("Stop the server")
    assert reader.answers == [answer(TOKENS), answer(OTHER), answer(OTHER, seed=1)]

"""The commands on prompts against real engines: the manual's commands, and the keys of each kind of cache."""

import json
from pathlib import Path

import pytest

from tests.ops.commands import config_file, kvpool
from tests.ops.examples import blocks, page, run_examples
from tests.support.harness import Engine, Server, check, checkpoint, connector, prompt, saved
from tests.support.node_server import node_server

pytestmark = pytest.mark.engine

EXAMPLES = blocks(page("guides/prompts.md"), "console")
CHAT_TEMPLATE = (
    "{% for each in messages %}{{ 'w10' if each.role == 'system' else 'w11' }} {{ each.content }} w12 "
    "{% endfor %}{% if add_generation_prompt %}w13{% endif %}"
)
AUTHORISED = {"Authorization": "Bearer sesame"}


def words(length, seed):
    return " ".join(f"w{token}" for token in prompt(length, seed))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    disk = {"path": tmp_path_factory.mktemp("disk")}
    with node_server("16MiB", local={"tiers": "disk"}, disk=disk, timeout=30) as node:
        flags = [
            *("--served-model-name", "my-model", "an-alias", "--api-key", "sesame"),
            *("--chat-template", CHAT_TEMPLATE, "--enable-prompt-tokens-details"),
            *("--kv-transfer-config", json.dumps(connector(config=str(node.config)))),
        ]
        with Server("llama", *flags) as server:
            yield node, server


@pytest.fixture
def server(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVPOOL_CONFIG", str(served[0].config))
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    return served[1]


def chat_hit(server, messages, **body):
    server.forget()
    body |= {"messages": messages, "max_tokens": 1}
    usage = server.post("/v1/chat/completions", body, AUTHORISED)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_the_manuals_commands_print_what_it_shows_and_the_engine_hits_what_they_say(server):
    system, pump, valve = words(140, 1), words(400, 2), words(300, 3)
    Path("manuals").mkdir()
    Path("system.txt").write_text(system + "\n")
    Path("manuals/pump.txt").write_bytes(f"\ufeff{pump}\r\n".encode())
    Path("manuals/valve.txt").write_text(valve)
    Path("manuals/logo.png").write_bytes(b"\x89PNG\r\n")
    Path("manuals/.hidden").write_text(valve)

    assert len(EXAMPLES) == 5
    for block in EXAMPLES:
        run_examples(block.replace("http://localhost:8000", server.url))

    for document, hit in (valve, 384), (pump, 128):
        asked = [{"role": "system", "content": system}, {"role": "user", "content": f"{document} w7 w8"}]
        Path("request.json").write_text(json.dumps({"model": "an-alias", "messages": asked, "stream": True}))
        assert (
            kvpool("lookup", "request.json", "--engine", f"{server.url}/v1/", "--json").json["tokens"] == hit
        )
        assert chat_hit(server, asked) == hit


def test_warm_gives_each_document_its_cause_and_pins_for_a_tenant(server, monkeypatch):
    Path("docs/below").mkdir(parents=True)
    lengths = {"below/a.md": 1100, "b.txt": 1100, "short": 10, "empty": 0, "long": 2048}
    for seed, (name, length) in enumerate(lengths.items(), 10):
        Path("docs", name).write_text(words(length, seed))
    Path("docs/ids.json").write_text(json.dumps([10**6] * 100))
    Path("docs/link").symlink_to("nowhere")
    options = "--engine", server.url.removeprefix("http://"), "--tenant", "a secret"
    result = kvpool("warm", "docs", *options, "--pin", "--json", code=1)
    outcomes = {each["file"]: each["outcome"] for each in result.json["documents"]}
    assert sorted([outcomes.pop("below/a.md"), outcomes.pop("b.txt")]) == ["not pinned", "pooled"]
    causes = {"short": "too short", "empty": "too short", "long": "too long", "ids.json": "refused"}
    assert outcomes == causes | {"link": "unreadable"} and "secret" not in result.out
    assert "7/7" in result.err
    assert [pin["bytes_in_memory"] for pin in kvpool("pin", "--list", "--json").json["pins"]] == [1088 * 2048]

    server.forget()
    text = Path("docs/b.txt").read_text()
    check(server.generate(text, AUTHORISED, cache_salt="a secret"), 1088, text)
    assert kvpool("lookup", "docs/b.txt", "--engine", server.url, "--json").json["tokens"] == 0

    Path("template.txt").write_text("w5 w6 {document} w7 {question} " + words(100, 4))
    report = kvpool("warm", "docs/below", *options, "--template", "template.txt", "--json").json
    assert report["documents"][0]["prompt_tokens"] == 1104 and report["tokens"] == 1088

    monkeypatch.delenv("VLLM_API_KEY")
    assert "wants an API key" in kvpool("warm", "docs", *options, code=1).err


def test_warm_works_right_after_its_model_was_cleared(server):
    Path("docs").mkdir()
    Path("docs/a.txt").write_text(text := words(200, 20))
    server.generate(text, AUTHORISED)
    kvpool("clear", "my-model", "--yes")
    assert kvpool("lookup", "docs/a.txt", "--engine", server.url, "--json").json["tokens"] == 0
    server.forget()
    assert kvpool("warm", "docs", "--engine", server.url, "--json").json["tokens"] == 192


EAGLE = {"method": "eagle", "num_speculative_tokens": 2}
KINDS = {
    "tp and pp": ("llama", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
    "window": ("window", {}),
    "mamba": ("mamba", {"enable_prefix_caching": True}),
    "mamba with tails": (
        "mamba",
        {"enable_prefix_caching": True, "block_size": 128, "prefix_match_unit": 16},
    ),
    "drafter": ("llama", {"speculative_config": EAGLE}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_lookup_gives_the_hit_of_each_kind_of_engine(kind, runtime_dir, tmp_path):
    family, arguments = KINDS[kind]
    if kind == "drafter":
        arguments = {"speculative_config": EAGLE | {"model": str(checkpoint("eagle"))}}
    config = config_file(tmp_path)

    def command(name, tokens):
        (tmp_path / "ids.json").write_text(json.dumps(tokens))
        return kvpool(name, tmp_path / "ids.json", "-c", config, "--json").json

    def hits(*prompts):
        for tokens in prompts:
            engine.forget()
            predicted = command("lookup", tokens)["tokens"]
            output = engine.generate(tokens, max_tokens=1, kv_transfer_params={"skip_save": True})
            assert output.pooled == predicted
            yield predicted

    with Engine(family, kv_transfer_config=connector(), **arguments) as engine:
        tokens = saved(engine, prompt(430))
        whole, *_ = hits(tokens, tokens[:384], tokens[:256] + prompt(80, 1), tokens + prompt(100, 2))
        assert whole == (416 if "tails" in kind else 384)
        assert command("pin", tokens)["pooled"]
        [pin] = kvpool("pin", "--list", "-c", config, "--json").json["pins"]
        assert pin["bytes"] == pin["bytes_in_memory"] > 0
        command("forget", tokens)
        assert list(hits(tokens)) == [0]
        used = kvpool("status", "-c", config, "--json").json["namespaces"]
        assert not used.get(command("lookup", tokens)["namespace"], {}).get("objects")

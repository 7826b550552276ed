"""`kvpool simulate`, and the traces that it reads."""

import gzip
import json

import pytest
import typer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from kvpool.cli.simulate import simulate
from kvpool.errors import ConfigError
from kvpool.tools.simulate import trace as traces
from kvpool.tools.simulate.model_size import bytes_per_token
from kvpool.tools.simulate.replay import ceiling, replay

# Of 5,000 tokens, the second request can hit two blocks and the fourth three: its last is not complete.
REQUESTS = [(1600, [0, 1, 2, 3]), (1100, [0, 1, 4]), (700, [5, 6]), (1600, [0, 1, 2, 3])]
LINES = [{"timestamp": 0, "input_length": n, "output_length": 9, "hash_ids": ids} for n, ids in REQUESTS]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)
LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
MLA = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(simulate)

    def run(*options, trace=TEXT):
        (tmp_path / "trace").write_bytes(trace.encode() if isinstance(trace, str) else trace)
        arguments = [str(each) for each in (tmp_path / "trace", *options)]
        output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
        return json.loads(output[output.index("{") :]) if "--json" in options else output

    return run


@pytest.mark.parametrize(("tokens", "hits"), [("511", 0), ("1024", 3), ("1,536", 4), ("1M", 5), ("1e6", 5)])
def test_the_hit_rate_counts_leading_complete_blocks(run, tokens, hits):
    report = run("--capacity-tokens", tokens, "--json")
    assert report["lru_hit_rate"] == hits * 512 / 5000 <= report["hit_rate"]
    assert report["hit_rate"] <= report["unlimited_hit_rate"] == 5 * 512 / 5000


def test_a_pool_adds_only_what_the_engines_own_cache_has_lost(run):
    options = "--engine-tokens", 1024, "--capacity-tokens", "1024,1M"
    report = run(*options, "--json")
    small, large = report["points"]
    assert report["engine_hit_rate"] == pytest.approx(3 * 512 / 5000) == small["total_hit_rate"]
    assert (small["hit_rate"], large["hit_rate"]) == (0, 2 * 512 / (5000 - 3 * 512))
    assert large["total_hit_rate"] == pytest.approx(5 * 512 / 5000)
    assert run(*options).splitlines()[-1].split()[:3] == ["1,000,000", "0.512", "0.296"]


def test_the_default_is_a_sweep_up_to_the_whole_trace(run):
    assert [point["capacity_tokens"] for point in run("--json")["points"]] == [512, 1024, 2048]
    assert run().splitlines()[-1].split()[:4] == ["2,048", "0.512", "0.512", "0.512"]


@pytest.mark.parametrize(
    ("config", "size"), [(LLAMA, 131_072), ({"text_config": LLAMA}, 131_072), (MLA, 70_272)]
)
def test_a_model_turns_tokens_into_bytes(run, tmp_path, config, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = run("--model", tmp_path, "--capacity", "2GiB", "--json")
    assert report["capacity_tokens"] == 2**31 // size
    assert report["capacity_gib"] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("hybrid", "layers"),
    [
        ({"layer_types": ["linear_attention", "sliding_attention"] * 16, "full_attention_interval": 4}, 16),
        ({"attn_layer_period": 8, "attn_layer_offset": 4}, 4),  # Jamba
        ({"hybrid_override_pattern": "M-M*-ME-" * 4}, 4),  # Nemotron-H
        ({"layers_block_type": ["mamba", "moe", "attention", "mlp"] * 8, "num_hidden_layers": None}, 8),
        ({"layers_block_type": ["mamba", "hybrid"] * 16, "attention_head_dim": 256}, 2 * 16),  # Zamba2
        ({"full_attention_interval": 5}, 6),  # Qwen3-Next
        ({"attn_layer_indices": [9, 18, 27]}, 3),  # Bamba
        ({"full_attn_idxs": [2, 5]}, 2),  # LFM2
        ({"linear_attn_config": {"full_attn_layers": [4, 8]}}, 2),  # Kimi Linear
        ({"attn_type_list": [0, 0, 0, 1] * 8}, 8),  # MiniMax
        ({"block_types": ["recurrent", "recurrent", "attention"]}, 10),  # RecurrentGemma
    ],
)
def test_only_the_attention_layers_of_a_hybrid_count(tmp_path, hybrid, layers):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | hybrid))
    assert bytes_per_token(str(tmp_path), 2) == layers * 4096


@pytest.mark.slow
def test_it_draws_a_plot(run, tmp_path):
    run("--bytes-per-token", 2**20, "--plot", tmp_path / "plot.svg")
    assert all(word in (tmp_path / "plot.svg").read_text() for word in ("kvpool", "LRU", "Unlimited", "GiB"))


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n"),
        TEXT.replace("\n", "\r").strip(),
        TEXT.replace("\n", "\n\ufeff"),
        TEXT.replace("1600", '"1600"').replace("1100", "1100.0").replace("[0, 1, 4]", '["0", 1, 4]'),
        TEXT.replace('"timestamp"', '"café"').encode("latin-1"),
        json.dumps(LINES, indent=2),
        TEXT.replace(": 9", ": NaN"),
        gzip.compress(TEXT.encode()),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "joined", "numbers", "latin-1", "array", "nan", "gzip"],
)
def test_a_trace_reads_the_same_however_it_was_saved(run, saved):
    assert run("--json", trace=saved) == run("--json")


@pytest.mark.parametrize(
    ("trace", "options", "message"),
    [
        ("", [], "no requests"),
        (TEXT + '{"input_length": 5', [], "line 5: Expecting"),
        ('{"input_length": 5}', [], "line 1: .*hash_ids"),
        ('{"input_length": -1, "hash_ids": []}', [], ">= 0"),
        (gzip.compress(TEXT.encode())[:-20], [], "Cannot read"),
        (TEXT, ["--block-tokens", 1024], "--block-tokens"),
        (TEXT, ["--capacity-tokens", "3GiB"], "not a number of tokens"),
        (TEXT, ["--capacity-tokens", "0"], "not a number of tokens"),
        (TEXT, ["--engine-tokens", "lots"], "--engine-tokens: .* not a number"),
        (TEXT, ["--capacity", "3GiB"], "needs --model"),
    ],
    ids=range(10),
)
def test_bad_input_is_named(run, trace, options, message):
    with pytest.raises(ConfigError, match=message):
        run(*options, trace=trace)


@pytest.mark.parametrize("limit", ["MAX_LINE_CHARACTERS", "MAX_BLOCKS"])
def test_a_trace_past_a_limit_is_refused(run, monkeypatch, limit):
    monkeypatch.setattr(traces, limit, 10)
    with pytest.raises(ConfigError, match="limit of 10"):
        run()


def test_ids_that_do_not_fit_the_format_get_a_warning(run):
    assert run("--json")["warnings"] == []
    assert "too few hash_ids" in run("--json", "--block-tokens", 16)["warnings"][0]
    assert (
        "follow different ids" in run("--json", trace=TEXT.replace("[0, 1, 4]", "[7, 1, 4]"))["warnings"][0]
    )


_lines = st.lists(st.integers(-1, 6) | st.sampled_from(["a", "1", 2**70]), max_size=6).map(
    lambda ids: json.dumps({"input_length": 512 * len(ids), "hash_ids": ids}).encode()
)
_damage = st.lists(st.tuples(st.integers(0, 300), st.binary(max_size=3)), max_size=2)


@settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(_lines, max_size=8), _damage, st.integers(0, 4000))
def test_any_bytes_are_replayed_or_refused(tmp_path, lines, damage, capacity):
    data = bytearray(b"\n".join(lines))
    for at, junk in damage:
        data[at : at + 1] = junk
    (tmp_path / "trace").write_bytes(data)
    try:
        trace = traces.read_trace(tmp_path / "trace", 512)
    except ConfigError as error:
        assert str(tmp_path) in str(error)
    else:
        assert 0 <= replay(trace, capacity) <= ceiling(trace) < 1

"""The race runs every contender on little traffic, and scores fairly. No timing is asserted."""

import json
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
from vllm.config import CacheConfig

from benchmarks import __main__ as command
from benchmarks import goals, race_tables, serving
from benchmarks.figures import RESULTS_VARIABLE, Figure
from benchmarks.race import agent_traces, packages, traffic
from benchmarks.race.contenders import CONTENDERS, KVPOOL, NONE
from benchmarks.race.heat import Outcome
from benchmarks.race.options import parse
from benchmarks.race.scores import score
from benchmarks.race.stand_ins import platforms
from benchmarks.serving import LOADED

CPU = platforms(small=False)[0]
WORKLOADS = {each.name: each for each in traffic.workloads(CPU.scale, agent_traces.made_up())}


@pytest.mark.engine
def test_every_contender_hits_and_gives_the_answers_of_no_connector(tmp_path, monkeypatch):
    monkeypatch.setenv(RESULTS_VARIABLE, str(tmp_path / "figures"))
    program = "from benchmarks.race import main; main(small=True)"
    subprocess.run([sys.executable, "-c", program], cwd=command.ROOT, check=True)
    figures = map(json.loads, (tmp_path / "figures").read_text().splitlines())
    rows = [figure["values"] for figure in figures if "values" in figure]
    assert [row["failure"] for row in rows if "failure" in row] == []
    assert {row["contender"] for row in rows} == set(CONTENDERS)
    for row in rows:
        assert (row["differing"], any(row["pooled"])) == (0, row["contender"] != NONE), row


def test_the_traffic_has_the_reuse_and_the_pressure_that_the_manual_says():
    cold, agents, documents = (WORKLOADS[name] for name in (traffic.COLD, traffic.AGENTS, traffic.DOCUMENTS))
    assert cold.reusable_tokens == 0 and len({each.prompt[:64] for each in cold.requests}) == 100
    assert [len(each.parts) for each in (cold, agents, documents)] == [1, 2, 2]
    assert agents.prompt_tokens - agents.reusable_tokens > CPU.scale.pool_tokens
    assert len({(each.topic, each.replica) for each in agents.requests}) == len(
        {each.topic for each in agents.requests}
    )
    distinct = documents.prompt_tokens - documents.reusable_tokens
    assert CPU.scale.cache_tokens < distinct < CPU.scale.pool_tokens


def test_a_request_continues_the_conversation_that_it_mostly_repeats():
    requests = [[1, 2, 3], [1, 7, 8], [1, 2, 3, 4], [1, 7, 8, 9], [5]]
    assert agent_traces.conversations_of(requests) == [0, 1, 0, 1, 2]


def test_kvpool_meets_the_best_rival_of_each_measure_and_a_miss_is_marked():
    agents = WORKLOADS[traffic.AGENTS]

    def heats(first_token, reused, answer=1):
        tokens = Counter({LOADED: reused * agents.prompt_tokens})
        return [{agents.name: Outcome(10, 1, [first_token], [[answer]], tokens)}]

    played = {NONE: heats(4, 0), KVPOOL: heats(1, 0.4, 2), "lmcache": heats(2, 0.1)}
    figures = score(CPU, [agents], played | {"offloading": heats(3, 0.32)}, {"mooncake-embedded": "it died"})
    by_work = {figure.work: figure for figure in figures}
    assert (by_work[goals.AGENTS_FIRST_TOKEN].ratio, by_work[goals.AGENTS_FIRST_TOKEN].missed) == (2, False)
    assert (by_work[goals.AGENTS_REUSE].ratio, by_work[goals.AGENTS_REUSE].missed) == (
        pytest.approx(1.25),
        True,
    )
    assert by_work[goals.ANSWERS].missed
    assert by_work[goals.AGENTS_REUSE].detail.endswith("since they failed: mooncake-embedded")
    table = race_tables.standings([Figure(race_tables.SETTING, CPU.name, None), *figures])
    assert "**Failed:** it died" in table and "OffloadingConnector (stand-in copies)" in table


def test_less_reuse_than_a_rivals_is_a_miss_even_at_equal_times():
    documents = WORKLOADS[traffic.DOCUMENTS]
    played = {
        name: [{documents.name: Outcome(10, 1, [1], [[1]], Counter({LOADED: tokens}))}]
        for name, tokens in ((KVPOOL, 900), ("lmcache", 1000))
    }
    assert [figure.work for figure in score(CPU, [documents], played, {}) if figure.missed] == [goals.REUSE]


def test_the_race_on_a_users_hardware_needs_neither_pytest_nor_the_cpu_platform(tmp_path):
    program = (
        "import sys; sys.modules.update(pytest=None, torchcpu=None); "
        "from benchmarks.__main__ import parse; parse(sys.argv[1:])"
    )
    arguments = ["race", f"--model={tmp_path}", "--memory=1GiB"]
    subprocess.run([sys.executable, "-c", program, *arguments], cwd=command.ROOT, check=True)


@pytest.mark.parametrize(("flags", "block_tokens"), [([], 16), (["-q", "fp8", "--block-size", "32"], 32)])
def test_a_replicas_cache_holds_as_many_tokens_at_any_block_size(tmp_path, monkeypatch, flags, block_tokens):
    monkeypatch.setattr(CacheConfig, "DEFAULT_BLOCK_SIZE", 16)
    monkeypatch.setattr(serving, "serve", serve := mock.Mock())
    [platform] = parse([f"--model={tmp_path}", "--memory=1GiB", "--", *flags]).platforms
    platform.prepare()
    platform.serve(0, [], {}, tmp_path / "log")
    blocks = platform.scale.cache_tokens // block_tokens
    assert f"--num-gpu-blocks-override={blocks}" in serve.call_args.args[0]


def test_lmcache_gets_cupy_only_on_a_users_hardware(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "provide", lambda _, requirements: requirements)
    [own] = parse([f"--model={tmp_path}", "--memory=1GiB"]).platforms
    assert {*CONTENDERS["lmcache"].provide(own)} - {*CONTENDERS["lmcache"].provide(CPU)} == {"cupy-cuda13x"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rounds=0"], "--rounds must be at least 1"),
        (["--memory=lots"], "--memory"),
        (["--devices", "0", "1"], "need --model"),
        (["--model=m", "--devices", "0", "1,2"], "as many devices"),
        (["--trace=missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(["race", *arguments])
    assert message in capsys.readouterr().err

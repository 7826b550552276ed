"""The benchmarks run, on little data, and their figures reach the docs. No timing is asserted."""

import importlib
import json
import math
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import ab, no_pool, page
from benchmarks.contenders import Stage
from benchmarks.figures import RESULTS_VARIABLE, Figure, in_turns, report
from benchmarks.goals import EXTRA_COPY
from benchmarks.hollow.pages import as_finite
from benchmarks.models import SHALLOW
from benchmarks.workloads import Question
from tests.support.harness import EngineError
from tests.support.servers import private_network

RESULTS = page.read(command.ROOT / "benchmarks/results.json")


@pytest.mark.engine
@pytest.mark.parametrize("name", [name for name in command.BENCHMARKS if name != "race"])  # See test_race.py.
def test_a_benchmark_runs_and_publishes(name, tmp_path, monkeypatch):
    monkeypatch.setenv(RESULTS_VARIABLE, str(tmp_path / "figures"))
    command.install_packages(name)
    with private_network():
        if name == "tiers":  # It would leave a plug-in on this process's path.
            program = f"from benchmarks.{name} import main; main(small=True)"
            subprocess.run([sys.executable, "-c", program], cwd=command.ROOT, check=True)
        else:
            importlib.import_module(f"benchmarks.{name}").main(small=True)
    figures = [Figure(**json.loads(line)) for line in (tmp_path / "figures").read_text().splitlines()]
    assert figures and all(one.detail if one.ratio is None else math.isfinite(one.ratio) for one in figures)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_marks_in_a_page_are_distinct_and_ordinary_numbers(dtype):
    numbers = np.array([0, *(1 << bit for bit in range(52)), 2**52 - 1])
    values = torch.from_numpy(as_finite(numbers)).view(dtype)
    assert values.isfinite().all() and (values >= torch.finfo(dtype).tiny).all()
    assert len(set(as_finite(numbers))) == len(numbers)


def test_a_table_has_the_worst_case_beside_the_best_and_a_goal_says_why_it_is_missed():
    ratios = {"A": 2, "B": 9, "C": 0.5, "D": 1}
    figures = [asdict(Figure("hit, Mooncake", case, each, each, each, 1)) for case, each in ratios.items()]
    text = "<!-- figures: connectors -->\n<!-- end --><!-- figures: goals -->\n<!-- end -->"
    text = page.render(text, {"connectors": {"figures": figures}})
    assert "| Hit, Mooncake | 1 | **3 of 4** | 0.50 for C:  | 9.00 for B:  |" in text
    assert f"| **missed** in 1 of 4 cases | 0.50 to 9.00 | hit: C | {EXTRA_COPY} |" in text


def test_every_goal_is_measured_and_every_miss_has_a_cause():
    goals = page.render("<!-- figures: goals -->\n<!-- end -->", RESULTS)
    assert "not measured" not in goals and "It is not known" not in goals


@pytest.mark.engine
def test_a_hit_with_wrong_bytes_ends_the_comparison_with_no_pool():
    def hit_a_damaged_page(child):
        from benchmarks.hollow.traffic import Traffic

        traffic, questions = Traffic(child.engine.llm, 0, 0), [Question(bytes(range(200)), 1)]
        for _ in range(2):
            traffic.play(questions, at_once=False)
        print("An intact hit has passed.")
        layers = child.engine.llm.llm_engine.vllm_config.compilation_config.static_forward_context
        list(layers.values())[-1].kv_cache.zero_()
        traffic.play(questions, at_once=False)

    with Stage(SHALLOW, 64, 256) as stage, pytest.raises(EngineError, match="wrong bytes") as failure:
        stage.engine(None).execute(hit_a_damaged_page)
    assert "An intact hit has passed." in failure.value.log


def test_a_ratio_pairs_the_rounds():
    figure = report("work", "case", [1, 2, 4], [3, 2, 8], goal=2.5)
    assert (figure.ratio, figure.low, figure.high, figure.missed) == (2, 1, 3, True)


def test_turns_rotate_and_the_warm_up_does_not_count():
    assert [(counts, who) for counts, _, who in in_turns("ab", 1)] == [
        (False, "a"),
        (False, "b"),
        (True, "b"),
        (True, "a"),
    ]


@pytest.mark.parametrize("path", ["README.md", "docs/reference/benchmarks.md"])
def test_the_docs_show_the_recorded_results(path):
    text = (command.ROOT / path).read_text()
    assert page.render(text, RESULTS) == text, "Figures are written by `python -m benchmarks`, not by hand."


def test_a_new_result_replaces_its_table_and_a_miss_is_marked(tmp_path):
    for directory in ("benchmarks", "docs/reference"):
        (tmp_path / directory).mkdir(parents=True)
    for path in ("README.md", "docs/reference/benchmarks.md"):
        shutil.copy(command.ROOT / path, tmp_path / path)
    figures = [asdict(Figure("a | b", "case", 0.5, 0.25, 0.75, goal=1))]
    command.write({"threads": {"machine": "m", "seconds": 1, "memory": 1, "figures": figures}}, tmp_path)
    assert (
        "| A \\| b | 1 | **0 of 1** | 0.50 (0.25-0.75) for case"
        in (tmp_path / "docs/reference/benchmarks.md").read_text()
    )
    assert "<svg" in (tmp_path / "docs/reference/race.svg").read_text()


@pytest.mark.parametrize(
    ("main", "arguments", "message"),
    [
        (command.main, ["nope"], "no benchmark 'nope'"),
        (no_pool.choose, ["--link", "5G"], "invalid choice: '5G'"),
        (no_pool.choose, ["--rounds", "0"], "--rounds must be at least 1"),
        (ab.main, ["model", "--turns=1"], "--turns at least 2"),
    ],
)
def test_bad_arguments_are_named(main, arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err

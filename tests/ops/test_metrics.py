"""Metrics, scraped from a real `vllm serve` and a real node server, and the dashboard and alerts on them."""

import json
import re
import urllib.request
from collections import Counter, defaultdict
from pathlib import Path

import promql_parser
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import Server, check, connector, prompt, wait_until
from tests.support.node_server import node_server
from tests.support.servers import Master, free_port, private_network

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "configs" / "deploy" / "monitoring"
PREFIX = "vllm:kvpool_"
TOKEN_BYTES = 2048


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(server):
    """kvpool's series, named as in `bytes_total[load]`."""
    found = Counter()
    for name, labels, value, *_ in samples(server.get("/metrics")):
        if name.startswith(PREFIX) and name.endswith(("_total", "_count")):
            own = [f"[{text}]" for label, text in labels.items() if label not in ("engine", "model_name")]
            found[name.removeprefix(PREFIX) + "".join(own)] = value
    return found


def growth(server, tokens, pooled, **options):
    """What one request adds to the counters, once its saves have ended."""
    before = scrape(server)
    check(server.generate(tokens, **options), pooled, tokens)
    server.forget()
    server.generate(prompt(3), max_tokens=1)  # Statistics travel with steps.
    grown = scrape(server) - before
    del grown["lookup_seconds_count"]  # A request that needs no answer may end before its lookup.
    return dict(grown)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    local = {"tiers": ["disk"], "tier_wait": 30, "refill": False, "metrics_port": free_port()}
    with node_server(local=local, disk={"path": str(tmp_path_factory.mktemp("disk"))}, timeout=30) as node:
        yield node


@pytest.fixture(scope="module")
def server(node):
    config = json.dumps(connector(**node.settings))
    with Server("llama", "--kv-transfer-config", config, env={"VLLM_LOG_STATS_INTERVAL": 0.5}) as server:
        yield server


def test_a_miss_a_save_and_a_hit_are_counted_exactly(server):
    assert growth(server, prompt(200, seed=1), 0) == {
        "lookup_tokens_total": 192,
        "missed_tokens_total[absent]": 192,
        "saved_tokens_total": 192,
        "bytes_total[save]": 192 * TOKEN_BYTES,
        "save_seconds_count": 1,
    }
    assert growth(server, prompt(270, seed=1), 192) == {
        "lookup_tokens_total": 256,
        "hit_tokens_total[memory]": 192,
        "bytes_total[load]": 192 * TOKEN_BYTES,
        "load_seconds_count": 1,
        "missed_tokens_total[absent]": 64,
        "saved_tokens_total": 64,
        "bytes_total[save]": 64 * TOKEN_BYTES,
        "save_seconds_count": 1,
    }
    skipped = growth(
        server, prompt(200, seed=1), 0, kv_transfer_params={"skip_load": True, "skip_save": True}
    )
    assert skipped == {"lookup_tokens_total": 192, "missed_tokens_total[skipped]": 192}
    assert server.metric(PREFIX + "held_blocks") == 0
    assert server.metric(PREFIX + "lookup_seconds_count") >= 2


def test_the_periodic_log_line_has_the_figures(server):
    growth(server, prompt(330, seed=2), 0)

    def logged():
        growth(server, prompt(330, seed=2), 320)  # vLLM logs nothing of an interval that computed no token.
        return re.search(r"KV Transfer metrics: .*hit_tokens\[memory\]=\d+, load_mean_ms=\d", server.log)

    wait_until(logged, "the log line", 60)


def test_an_outage_shows_and_ends_and_the_next_hit_names_its_tier(server, node):
    def open_breakers():
        server.generate(prompt(3), max_tokens=1)
        return [server.metric(PREFIX + "breaker_open", process=name) for name in ("scheduler", "rank0")]

    tokens = prompt(200, seed=3)
    growth(server, tokens, 0)
    node.stop()
    try:
        wait_until(lambda: open_breakers() == [1, 1], "both processes to report the outage")
        grown = growth(server, tokens, 0)
    finally:
        node.start()
    assert grown.pop("failures_total[lookup]") >= 1
    assert grown == {
        "lookup_tokens_total": 192,
        "missed_tokens_total[store_error]": 192,
        "failures_total[save]": 1,
        "dropped_tokens_total[save_failed]": 192,
    }
    wait_until(lambda: open_breakers() == [0, 0], "both processes to report the recovery")
    assert growth(server, tokens, 192)["hit_tokens_total[disk]"] == 192


def node_samples(node):
    url = f"http://127.0.0.1:{node.settings['local']['metrics_port']}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return samples(response.read().decode())


@pytest.fixture(scope="module")
def empty_cluster():
    """The samples of a node server whose cluster has a master and no storage."""

    def with_figures():
        found = node_samples(node)
        return any(sample.name == "kvpool_node_tier_nodes" for sample in found) and found

    local = {"tiers": ["mooncake"], "metrics_port": free_port()}
    with (
        private_network(),
        Master() as master,
        node_server(local=local, mooncake=master.section, staging_memory="16MiB", timeout=30) as node,
    ):
        return wait_until(with_figures, "the cluster's figures")


def test_a_cluster_with_no_storage_meets_the_conditions_of_its_alerts(empty_cluster):
    tier = {name: value for name, labels, value, *_ in empty_cluster if labels.get("tier") == "mooncake"}
    assert tier["kvpool_node_tier_breaker_open"] == 0
    for name in "healthy", "nodes", "capacity_bytes":
        assert tier[f"kvpool_node_tier_{name}"] == 0, name


@pytest.fixture(scope="module")
def exported(server, node, empty_cluster):
    """By sample name, the values of each label. Prometheus adds `instance`."""
    for pooled in (0, 64):
        growth(server, prompt(100, seed=4), pooled)
    found = defaultdict(lambda: defaultdict(set))
    for name, labels, *_ in samples(server.get("/metrics")) + node_samples(node) + empty_cluster:
        for label, value in (labels | {"instance": ""}).items():
            found[name][label].add(value)
    return dict(found)


def families(names):
    """The engine's metrics among these sample names, as the manual calls them."""
    ours = [name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)]
    return {re.sub(r"_(bucket|count|sum)$", "", name) for name in ours if not name.endswith("_created")}


def queries():
    """Each expression, with the labels that its legend or its message shows."""
    for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            yield rule["expr"], re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel.get("targets", ())):
        yield (
            target["expr"].replace("$__rate_interval", "1m"),
            re.findall(r"{{(\w+)}}", target["legendFormat"]),
        )
    for variable in dashboard["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        yield name, [label]


def test_every_metric_and_label_of_the_dashboard_and_the_alerts_exists(exported):
    named = set()
    for query, shown in queries():
        nodes = []
        promql_parser.walk(promql_parser.parse(query), nodes.append)
        groups = [
            set(n.modifier.labels) for n in nodes if isinstance(n, promql_parser.AggregateExpr) and n.modifier
        ]
        assert not groups or set(shown) <= groups[0], query
        selectors = [node for node in nodes if isinstance(node, promql_parser.VectorSelector)]
        assert {selector.name for selector in selectors} <= exported.keys(), query
        assert set(shown).union(*groups) <= exported[selectors[0].name].keys(), query
        for selector in selectors:
            named.add(selector.name)
            for matcher in selector.matchers.matchers:
                values = exported[selector.name].get(matcher.name)
                assert values and (matcher.value[0] == "$" or set(matcher.value.split("|")) <= values), query
    assert families(named) == families(exported)


def test_the_manual_lists_every_metric_reason_and_alert(exported):
    page = (ROOT / "docs/reference/metrics.md").read_text()
    names = families(exported) | exported[PREFIX + "missed_tokens_total"]["reason"]
    names |= set(re.findall(r"alert: (\w+)", (MONITORING / "alerts.yaml").read_text()))
    assert set(re.findall(r"^\| `(?!kvpool_node_)(\w+)` \|", page, re.M)) == names

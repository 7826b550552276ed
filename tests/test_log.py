"""Where kvpool's log lines go, and how often a fault is repeated."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvpool.utils import log as module
from kvpool.utils.log import MAX_REMEMBERED, REPEAT_SECONDS, RateLimitedLogger


@pytest.fixture
def log():
    return RateLimitedLogger("kvpool.example")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_fault_is_limited_for_each_subject_and_its_repeats_are_counted(log, clock, caplog):
    for name in ("disk", "disk", "valkey", "disk"):
        log.fault("%s is down.", name, subject=name)
    assert caplog.messages == ["disk is down.", "valkey is down."]
    for name in ("disk", "valkey", "disk"):
        clock.now += REPEAT_SECONDS
        log.fault("%s is down.", name, subject=name)
    assert caplog.messages[2:] == [
        "disk is down. (2 more suppressed since the last such line)",
        "valkey is down.",
        "disk is down.",
    ]


def test_without_a_subject_the_template_alone_counts(log, clock, caplog):
    for number in range(3):
        log.fault("Job %d failed.", number)
    assert caplog.messages == ["Job 0 failed."]


def test_only_the_latest_subjects_are_remembered(log, clock, caplog):
    for subject in [*range(MAX_REMEMBERED + 1), MAX_REMEMBERED, 0]:
        log.fault("%d", subject, subject=subject)
    assert caplog.messages[MAX_REMEMBERED:] == [str(MAX_REMEMBERED), "0"]


def test_a_warning_is_logged_once_for_each_text(log, caplog):
    for name in "aba":
        log.warning_once("%s has no effect.", name)
    assert caplog.messages == ["a has no effect.", "b has no effect."]


def test_a_line_names_the_code_that_logged_it(log, caplog):
    log.warning("one")
    log.fault("two")
    log.warning_once("three")
    assert [record.filename for record in caplog.records] == ["test_log.py"] * 3


KVPOOL = "from kvpool.utils.log import RateLimitedLogger; log = RateLimitedLogger('kvpool.example')"
# This is vLLM's default, except that it disables other loggers, as a user's own configuration may.
VLLM = """sys.modules['vllm'] = sys; logging.config.dictConfig({
    'version': 1,
    'formatters': {'vllm': {'format': 'vllm %(name)s %(filename)s %(message)s'}},
    'handlers': {'vllm': {'class': 'logging.StreamHandler', 'formatter': 'vllm'}},
    'loggers': {'vllm': {'handlers': ['vllm'], 'level': 'INFO', 'propagate': False}},
})"""
ROOT = "logging.basicConfig(format='root %(name)s %(message)s')"
OWN_HANDLER = """own = logging.getLogger('vllm.kvpool'); own.propagate = False
own.addHandler(logging.StreamHandler())"""
VLLM_TO_ROOT = "sys.modules['vllm'] = sys; logging.getLogger('vllm').setLevel('INFO')"
IN_VLLM = ["vllm kvpool.example <string> started", "vllm kvpool.example <string> down"]


@pytest.mark.parametrize(
    ("steps", "lines"),
    [
        ([KVPOOL, VLLM], IN_VLLM),
        ([VLLM, KVPOOL], IN_VLLM),
        ([KVPOOL, ROOT], ["root kvpool.example down"]),
        ([VLLM, KVPOOL, ROOT], [IN_VLLM[0], "root kvpool.example down"]),
        ([KVPOOL], ["down"]),
        ([VLLM, OWN_HANDLER, KVPOOL], ["started", "down"]),
        ([VLLM_TO_ROOT, ROOT, KVPOOL], ["root kvpool.example started", "root kvpool.example down"]),
    ],
    ids=[
        "before vLLM",
        "after vLLM",
        "a command",
        "vLLM and a root handler",
        "no configuration",
        "a handler for kvpool",
        "vLLM logs through the root",
    ],
)
def test_each_line_is_printed_once_under_one_name(steps, lines):
    script = ["import logging.config, sys", *steps, "log.debug('x'); log.info('started'); log.fault('down')"]
    result = subprocess.run([sys.executable, "-c", "\n".join(script)], capture_output=True, text=True)
    assert result.stderr.splitlines() == lines

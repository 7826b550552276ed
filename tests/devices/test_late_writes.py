"""vLLM's scheduler and the connector over a device whose writes happen only when an event is waited for."""

from functools import partial

import pytest

from kvpool.accelerator import AcceleratorDevice
from tests.devices.simulated import Event, SimulatedDevice, Simulator
from tests.rig.engine import Engine, pool, prompt
from tests.rig.model import WrongBytes
from tests.rig.setups import Setup

pytestmark = pytest.mark.slow


class LateStream:
    """The model's stream. The transfer threads go first, so a copy without a fence reads too early."""

    def __init__(self):
        self.simulator, self.wrong, self.transfers = Simulator(), [], None

    def submit(self, work):
        def run():
            try:
                work()
            except WrongBytes as error:  # It may run on a transfer thread, which would only log it.
                self.wrong.append(error)

        self.simulator.model.queue(run)

    def fence(self):
        event = Event()
        event.record(self.simulator.model)
        return event

    def wait(self, fence):
        assert self.transfers.wait_idle(60)
        fence.synchronize()


def two_passes(patch, count, layerwise):
    """The tokens that the pool supplied to each prompt of the second pass, and the pages read wrong."""
    stream = LateStream()
    patch.setattr("kvpool.device.device_class", lambda _: partial(SimulatedDevice, module=stream.simulator))
    patient = dict.fromkeys(("timeout", "lookup_timeout", "hold_timeout"), 60)
    settings = pool(layerwise=layerwise, decline_slow_hits=False, local={"memory": "16MiB"}, **patient)
    with Engine(Setup(batch_tokens=48), settings, stream=lambda: stream) as engine:
        stream.transfers = engine.ranks[0].connector.worker.transfers
        for _ in range(2):
            engine.forget()
            hits = [engine.generate(prompt(130, seed)).external for seed in range(count)]
    assert not stream.simulator.violations
    return hits, stream.wrong


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_cached_second_pass_reads_the_bytes_of_the_first(runtime_dir, monkeypatch, layerwise):
    assert two_passes(monkeypatch, 50, layerwise) == ([128] * 50, [])


def test_without_the_fence_it_reads_what_was_there_before(runtime_dir, monkeypatch):
    monkeypatch.setattr(AcceleratorDevice, "wait", lambda self, fence: self._enter_thread_once())
    hits, wrong = two_passes(monkeypatch, 1, layerwise=False)
    assert hits == [128] and wrong

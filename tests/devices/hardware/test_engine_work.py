"""What an engine does on the device beside kvpool's copies: graphs, and the fingerprint of its weights."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from kvpool.namespace.fingerprint import fingerprint
from tests.devices.hardware.machine import DEVICE, QUICK, llama_section, needs_accelerator, opened
from tests.devices.reference import copy_of

FRACTAL_NZ = 29


def new_graph():
    """A graph, and the context in which it is captured."""
    module = torch.get_device_module(DEVICE)
    graph = module.NPUGraph() if DEVICE.type == "npu" else module.CUDAGraph()
    return graph, module.graph(graph)


@needs_accelerator
def test_a_graph_is_captured_after_the_proof_of_start_up(pool):
    counter, (graph, capturing) = torch.zeros(1, device=DEVICE), new_graph()
    with opened(llama_section(), pool.store):
        with capturing:
            counter.add_(1)
        graph.replay()
    assert counter.item() == 1


@needs_accelerator
def test_a_graph_is_captured_and_replayed_during_pinning_and_copying(pool):
    section, counter, (graph, capturing) = llama_section(), torch.zeros(1, device=DEVICE), new_graph()
    save = copy_of(section, range(16), pool.store.arena())

    def pin_and_copy(distance):
        device.settle(save.arena)
        device.gather(save)
        device.scatter(replace(save, blocks=save.blocks + distance))

    with opened(section, pool.store) as device, ThreadPoolExecutor(1) as threads:
        with capturing:
            counter.add_(1)
            threads.submit(pin_and_copy, 16).result()
        copying, replays = threads.submit(pin_and_copy, 32), 0
        while not (replays and copying.done()):
            graph.replay()
            replays += 1
            time.sleep(0.001)
        copying.result()
    view = section.layers[-1].regions[0].view.cpu()
    assert counter.item() == replays
    assert torch.equal(view[:16], view[16:32]) and torch.equal(view[:16], view[32:48])


def model_of(weights):
    model = torch.nn.Module()
    for index, weight in enumerate(weights):
        model.register_parameter(f"weight{index}", torch.nn.Parameter(weight, requires_grad=False))
    return model


def random_weights():
    size = (256, 512) if QUICK else (4096, 14336)
    quantised = torch.randint(-100, 100, size, dtype=torch.int8)
    return [torch.randn(size).bfloat16(), quantised, torch.randn(size).half().t(), torch.randn(7)]


def test_the_fingerprint_is_the_hosts_and_follows_one_changed_weight(record_property):
    weights = random_weights()
    model = model_of(weight.to(DEVICE, copy=True) for weight in weights)
    began, first = time.perf_counter(), fingerprint(model)
    record_property(
        "fingerprint", {"bytes": sum(w.nbytes for w in weights), "seconds": time.perf_counter() - began}
    )
    assert first is not None and first == fingerprint(model_of(weights))
    model.weight1[3, 5:6].fill_(101)
    assert fingerprint(model) not in (first, None)


@pytest.mark.skipif(bool(DEVICE) and DEVICE.type != "npu", reason="it needs an NPU")
def test_the_fingerprint_reads_weights_in_the_npus_own_format():
    import torch_npu

    torch_npu.npu.config.allow_internal_format = True
    first = random_weights()[1]
    second = first.clone()
    second[3, 5] = 101
    cast = [torch_npu.npu_format_cast(weight.to(DEVICE), FRACTAL_NZ) for weight in (first, first, second)]
    prints = [fingerprint(model_of([weight])) for weight in cast]
    assert None not in prints and prints[0] == prints[1] != prints[2]

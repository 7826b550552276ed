"""The CPU platform and the checkpoints, without kvpool. The other engine tests rest on these."""

from unittest import mock

import numpy as np
import pytest
import torchcpu

from tests.support.checkpoints import FAMILIES
from tests.support.harness import Engine, checkpoint, prompt, reference
from tests.support.process import Process

POOLED_FAMILIES = [family for family in FAMILIES if family != "hrm"]
"""kvpool refuses `hrm`, so no test rests on its output."""


def _transformers_tokens(path, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model, sequence = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), list(tokens)
    with torch.no_grad():
        for _ in range(8):
            sequence.append(int(model(torch.tensor([sequence]), use_cache=False).logits[0, -1].argmax()))
    return sequence[len(tokens) :]


@pytest.mark.engine
@pytest.mark.parametrize("family", POOLED_FAMILIES)
def test_the_platform_generates_what_transformers_does(family):
    path, tokens = checkpoint(family), prompt(100)
    with Process() as process:
        assert reference(family, tokens) == process.execute(lambda child: _transformers_tokens(path, tokens))


@pytest.mark.engine
@pytest.mark.parametrize("family", POOLED_FAMILIES)
def test_wrong_pages_change_the_output(family):
    tokens = prompt(300)
    with Engine(family, max_num_batched_tokens=128) as engine:
        engine.generate(tokens)
        right = engine.generate(tokens)
        engine.spoil_pages()
        wrong = engine.generate(tokens)
    assert right.cached == wrong.cached > 0
    assert right.tokens == reference(family, tokens) != wrong.tokens


def _run_each_kernel_both_ways():
    """Has the engine fail if a kernel stores other bytes on NumPy than in Triton's interpreter."""
    from triton.runtime import interpreter

    from tests.support import numpy_kernels

    memory, stores = numpy_kernels.memory, []
    store, run = memory.store, interpreter.InterpretedFunction.run

    def record(addresses, values, mask):
        addresses, values, mask = np.broadcast_arrays(addresses, values, mask.astype(bool))
        stores.append((addresses[mask].tobytes(), values[mask].tobytes()))
        store(addresses, values, mask)

    def compare(kernel, *arguments, grid, warmup, **keywords):
        stores.clear()
        ran = not warmup and numpy_kernels.try_to_run(kernel, grid, arguments, keywords)
        on_numpy = list(stores)
        numpy_kernels.language.undo()
        stores.clear()
        with mock.patch.object(numpy_kernels, "try_to_run", return_value=False):
            run(kernel, *arguments, grid=grid, warmup=warmup, **keywords)
        assert not ran or stores == on_numpy, kernel.fn
        print(f"{kernel.fn.__name__} ran {'both ways' if ran else 'in Triton alone'}")

    memory.store, interpreter.InterpretedFunction.run = record, compare


@pytest.mark.engine
@pytest.mark.parametrize("family", ["window", "mamba"])
def test_kernels_store_the_same_on_numpy_as_in_tritons_interpreter(family):
    with Engine(family, max_num_batched_tokens=128, prepare=_run_each_kernel_both_ways) as engine:
        engine.generate_all([prompt(150), prompt(30, seed=1)], max_tokens=3)
        assert engine.generate(prompt(160), max_tokens=2, temperature=0.5).cached
        assert "_compute_slot_mappings_kernel ran both ways" in engine.log
        assert "_gumbel_sample_kernel ran in Triton alone" in engine.log


@pytest.mark.parametrize(
    ("node", "visible", "active"),
    [
        (None, None, True),
        ("/dev/nvidia[0-9]*", None, False),
        ("/dev/davinci[0-9]*", None, False),
        ("/dev/nvidia[0-9]*", "0", False),
        ("/dev/nvidia[0-9]*", "", True),
    ],
)
def test_the_platform_stands_aside_for_an_accelerator(monkeypatch, node, visible, active):
    monkeypatch.setattr(torchcpu.glob, "glob", lambda pattern: [pattern] if pattern == node else [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (torchcpu.register() is not None) == active

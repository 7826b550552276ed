"""The stand-in NPU itself, and what ties it to the published torch_npu and vllm-ascend."""

import ast
import re

import pytest

from tests.ascend.engines import RELEASES, STAND_IN, on_the_device
from tests.support.downloads import unpacked

pytestmark = pytest.mark.engine

NEWEST = next(iter(RELEASES))
TO_DEVICE, TO_HOST, WITHIN_DEVICE = range(3)


def peek(tensor):
    """Returns what the device's memory holds right now, as a DMA would find it."""
    from hostnpu.memory import host_alias

    return host_alias(tensor).tolist()


def test_work_runs_only_once_it_is_waited_for_and_streams_overtake():
    def run(_):
        import torch

        first, second, event = torch.npu.Stream(), torch.npu.Stream(), torch.npu.Event()
        source, careless, careful = torch.zeros(3, 1, device="npu")
        torch.npu.synchronize()
        with torch.npu.stream(first):
            source.add_(1)
            event.record()
            source.add_(1)
        with torch.npu.stream(second):
            careless.copy_(source)
            second.wait_event(event)
            careful.copy_(source)
        before = peek(source)
        second.synchronize()
        return before, peek(careless), peek(careful), peek(source)

    assert on_the_device(NEWEST, run) == ([0], [0], [1], [1])


def test_only_a_copy_with_pinned_memory_is_late():
    def run(_):
        import torch

        found = []
        for pinned in True, False:
            up, down = torch.ones(1, pin_memory=pinned), torch.zeros(1, pin_memory=pinned)
            on_device = up.to("npu", non_blocking=True)
            up.fill_(2)
            down.copy_(on_device, non_blocking=True)
            early = down.item()
            torch.npu.current_stream().synchronize()
            found.append((early, down.item()))
        return found

    assert on_the_device(NEWEST, run) == [(0, 2), (1, 1)]


def copy_by_address(source, target, direction, size=None):
    import torch
    import vllm_ascend.vllm_ascend_C  # noqa: F401

    columns = source.data_ptr(), target.data_ptr(), size or target.nbytes
    torch.ops._C_ascend.swap_blocks_batch(*(torch.tensor([each]) for each in columns), direction)


@pytest.mark.parametrize("release", RELEASES)
def test_batches_copy_in_three_directions_and_refuse_the_wrong_memory(release):
    def run(_):
        import torch

        up, down = torch.arange(4).pin_memory(), torch.zeros(4, dtype=torch.int64).pin_memory()
        first, second, other = (torch.empty_like(up, device=name) for name in ("npu:0", "npu:0", "npu:1"))
        for copy in (up, first, TO_DEVICE), (first, second, WITHIN_DEVICE), (second, down, TO_HOST):
            copy_by_address(*copy)
        early = down.tolist()
        torch.npu.synchronize()
        for wrong in [
            (up, first, TO_HOST),
            (torch.arange(4), first, TO_DEVICE),
            (first, other, WITHIN_DEVICE),
            (first, second, WITHIN_DEVICE, first.nbytes + 1),
        ]:
            with pytest.raises(RuntimeError, match="is not between"):
                copy_by_address(*wrong)
        return early, down.tolist()

    assert on_the_device(release, run) == ([0, 0, 0, 0], [0, 1, 2, 3])


def test_fractal_nz_shows_plain_values_to_operators_and_tiles_to_a_copy():
    def run(_):
        import torch

        import torch_npu

        plain = torch.arange(20 * 24, dtype=torch.int16).view(20, 24)
        tiled = torch_npu.npu_format_cast(plain.to("npu"), 29)
        back = torch_npu.npu_format_cast(tiled, 2)
        assert [torch_npu.get_npu_format(each) for each in (tiled, tiled[3], back)] == [29, 29, 2]
        assert back.tolist() == plain.tolist() and (tiled.T[5] + 1).tolist() == (plain.T[5] + 1).tolist()
        tiled[1, 17] -= 42
        raw = torch.empty(tiled.untyped_storage().nbytes() // 2, dtype=torch.int16, device="npu")
        copy_by_address(tiled, raw, WITHIN_DEVICE)
        return raw.view(2, 32, 16).tolist()

    left, right = on_the_device(NEWEST, run)
    assert left[1] == list(range(24, 40)) and right[1] == [40, -1, *range(42, 48), *[0] * 8]
    assert left[20] == [0] * 16


def test_what_the_stand_in_lacks_raises():
    def run(_):
        import torch_npu

        with pytest.raises(NotImplementedError) as error:
            torch_npu.npu_quant_matmul()
        return str(error.value)

    assert on_the_device(NEWEST, run) == "The stand-in NPU has no torch_npu.npu_quant_matmul."


def public_names(body):
    return {node.name for node in body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"}


def test_the_stand_in_offers_no_name_that_torch_npu_lacks():
    """So whatever kvpool uses here exists on hardware. The real package cannot be imported without CANN."""

    def names_here(_):
        import torch

        found = [name for name, value in vars(torch.npu).items() if callable(value) and name[0] != "_"]
        helpers = {"SimpleNamespace", "device_index", "missing"}
        methods = [set(vars(kind)) for kind in (torch.npu.Stream, torch.npu.Event)]
        return set(found) - helpers, {name for name in set.union(*methods) if name[0] != "_"}

    real = unpacked("torch-npu", "2.13.0") / "torch_npu"
    functions, methods = on_the_device(NEWEST, names_here)
    operators = public_names(ast.parse((STAND_IN / "hostnpu/cann_operators.py").read_text()).body)
    for ours, files in [
        (functions, ["npu/__init__.py", "npu/_backends.py"]),
        (methods - {"enqueue", "run_until"}, ["npu/streams.py"]),
        (operators, ["csrc/aten/npu_native_functions_by_codegen.yaml"]),
    ]:
        words = set(re.findall(r"\w+", "".join((real / file).read_text() for file in files)))
        assert len(ours) > 5 and ours - words == set()
    assert re.search(
        r"class Event.*?def __new__\([^)]*blocking=", (real / "npu/streams.py").read_text(), re.S
    )

"""Torch's own operators on the device: each is queued on a stream, and later runs its CPU kernel.

As on hardware, a caller gets its result's memory at once and its values later. It waits only where it needs
a value on the host, or where the result's shape depends on the values.
"""

import torch

from hostnpu.memory import PINNED, on_npu, place_of
from hostnpu.nested import leaves, replace_each
from hostnpu.streams import launch, launch_into

aten = torch.ops.aten

_library = torch.library.Library("_", "IMPL")


def _on_meta(compute, arguments, keywords):
    def shape_only(tensor):
        if not on_npu(tensor):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    arguments, keywords = replace_each(torch.Tensor, shape_only, (arguments, keywords))
    return compute(*arguments, **keywords)


def _empty_like(results, operands):
    device = next(filter(on_npu, leaves(operands))).device
    return replace_each(
        torch.Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device),
        results,
    )


def _run_now(compute, arguments, keywords):
    found = []
    launch(lambda *a, **k: found.append(compute(*a, **k)), *arguments, **keywords).synchronize()
    results = _empty_like(found[0], (arguments, keywords))
    if any(map(on_npu, leaves(results))):
        launch_into(results, lambda: found[0])
    return results


def _copy(source, target, non_blocking=False):
    """Like a driver, it copies in the background only from and to pinned memory, and only if asked to."""
    if on_npu(source) and on_npu(target):
        launch(torch.Tensor.copy_, target, source)
        return target
    host = source if on_npu(target) else target
    pinned = place_of(host.data_ptr(), 1) == PINNED
    if on_npu(target):
        late = source.detach() if pinned else source.clone()
        stream = launch(lambda on_device: on_device.copy_(late), target)
        waits = not non_blocking
    else:
        late = target.detach()
        stream = launch(late.copy_, source)
        waits = not (non_blocking and pinned)
    if waits:
        stream.synchronize()
    return target


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        resized = tensor.new_empty(size)
        if kept := min(tensor.numel(), resized.numel()):
            resized.view(-1)[:kept] = tensor.reshape(-1)[:kept]
        tensor.set_(resized)
    return tensor


def _write_in_place(operator, written, arguments, keywords):
    if any(tensor.numel() == 0 for tensor in leaves(written)):  # An `out=` may have yet to get its shape.
        shapes = _on_meta(operator, arguments, keywords)
        for tensor, shaped in zip(leaves(written), leaves(shapes), strict=False):
            _resize(tensor, shaped.shape)
    launch(operator, *arguments, **keywords)
    return None if not operator._schema.returns else written[0] if len(written) == 1 else tuple(written)


_SPECIAL = {
    aten._copy_from.default: _copy,
    aten.resize_.default: _resize,
    aten.record_stream.default: lambda tensor, stream: None,
}


def _dispatch(operator, *arguments, **keywords):
    if operator in _SPECIAL:
        return _SPECIAL[operator](*arguments, **keywords)
    given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | keywords
    if written := [given[each.name] for each in operator._schema.arguments if each.is_write]:
        return _write_in_place(operator, written, arguments, keywords)
    try:
        shapes = _on_meta(operator, arguments, keywords)
    except (NotImplementedError, RuntimeError):  # Its result depends on values, as for `item` and `nonzero`.
        return _run_now(operator, arguments, keywords)
    return launch_into(_empty_like(shapes, (arguments, keywords)), operator, *arguments, **keywords)


def install():
    _library.fallback(_dispatch, "PrivateUse1")

"""How far rounding moves a pretrained model's KV in bf16, beside how far each planted fault does.

The pool's own measure is taken of each object of 64 tokens. Noise shows its largest distance over the
objects, and a fault its smallest over the chunks, since a tolerance must tell those apart.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks import MODEL
from benchmarks.figures import note, require, within_limit
from kvpool import Pool
from kvpool.layout import Section, canonical_layer
from kvpool.transfer.distance import TOLERANCES, ValueRange, distance
from tests.support.harness import Engine, checkpoint, connector, prompt

CHUNK = 64
TEXT = Path(__file__).parents[1] / "LICENSE"
FP8 = torch.float8_e4m3fn


def compute(
    model: str,
    tokens: list[int],
    step: int = 0,
    first: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> torch.Tensor:
    """Returns the KV by layer, head and token, with K and V side by side. `step` tokens go in at a time."""
    network, cache, ids = (
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **options),
        DynamicCache(),
        torch.tensor([tokens]),
    )
    with torch.no_grad():
        for start in range(0, len(tokens), step := step or len(tokens)):
            places = first + torch.arange(start, min(start + step, len(tokens)))[None]
            network.model(ids[:, start : start + step], position_ids=places, cache=cache)
    return torch.stack([torch.cat([each.keys[0], each.values[0]], -1) for each in cache.layers]).bfloat16()


def stored_by_vllm(model: str, tokens: list[int], like: torch.Tensor) -> torch.Tensor:
    """Returns the same as a real engine computes it, read back through the pool."""
    layers = torch.zeros_like(like).unflatten(2, (-1, CHUNK)).transpose(1, 2).contiguous()
    with tempfile.TemporaryDirectory() as directory:
        disk = {"backend": "disk", "disk": {"path": directory}, "timeout": 60}
        pool = connector(byte_format="canonical", chunk_tokens=CHUNK, **disk)
        with Engine(model, dtype="bfloat16", kv_transfer_config=pool, kv_cache_memory_bytes=2**27) as engine:
            engine.generate([*tokens, 0], max_tokens=1)
            name = engine.in_scheduler(lambda scheduler: scheduler.connector.scheduler.namespace.id.hex())
        with Pool(disk) as reader:
            reader.register(list(layers), namespace=name)
            require(
                reader.load(tokens, range(layers.shape[1])) == len(tokens), "the engine stored too little"
            )
    return layers.transpose(1, 2).flatten(2, 3)


def distances(one: torch.Tensor, other: torch.Tensor) -> list[float]:
    """Returns the distance of each chunk, which is that of its farthest object."""
    layers, heads, tokens, width = one.shape
    section = Section((canonical_layer("", [one[:1, :1, :CHUNK]], 1),) * layers, 1)
    values = [ValueRange(0, CHUNK * width * one.itemsize, one.dtype, (width // 2, width // 2))]

    def stored(kv: torch.Tensor, head: int, start: int) -> Any:
        return kv[:, head, start : start + CHUNK].contiguous().view(-1).view(torch.uint8).numpy()

    return [
        max(
            distance(section, values, stored(one, head, start), stored(other, head, start))
            for head in range(heads)
        )
        for start in range(0, tokens, CHUNK)
    ]


def _changed(kv: torch.Tensor, change: Callable[[torch.Tensor], object]) -> torch.Tensor:
    change(copy := kv.clone())
    return copy


def measure(model: str, tokens: list[int]) -> None:
    kv = compute(model, tokens)
    half, config = kv.shape[-1] // 2, AutoConfig.from_pretrained(model)
    noise = {
        "another attention kernel": compute(model, tokens, attn_implementation="eager"),
        "a prefill in steps of 48 tokens": compute(model, tokens, step=48),
        "computed in float32": compute(model, tokens, dtype=torch.float32),
        "vLLM against Transformers": stored_by_vllm(model, tokens, kv),
    }
    theta = config.rope_parameters | {"rope_theta": config.rope_parameters["rope_theta"] * 2}
    interleaved = kv[..., :half].unflatten(-1, (2, -1)).mT.flatten(-2)
    faults = {
        "RoPE's channels interleaved": torch.cat([interleaved, kv[..., half:]], -1),
        "every position one too high": compute(model, tokens, first=1),
        "RoPE's base doubled": compute(model, tokens, rope_parameters=theta),
        "another chunk's object": kv.roll(CHUNK, 2),
        "another head's object": kv.roll(1, 1),
        "K and V swapped": kv.roll(half, 3),
        "one layer's V zeroed": _changed(kv, lambda each: each[-1, :, :, half:].zero_()),
        "one wrong token in each chunk": _changed(
            kv, lambda each: each[:, :, 7::CHUNK].copy_(kv[:, :, 8::CHUNK])
        ),
    }
    for dtype, name in (torch.bfloat16, "bf16"), (FP8, "rounded to fp8"):
        tolerance = TOLERANCES[dtype]
        for case, other in noise.items():
            largest = max(distances(kv.to(dtype), other.to(dtype)))
            if largest:
                within_limit(f"the tolerance, against noise, {name}", case, largest, tolerance)
            else:
                note(f"noise, {name}", case, "the bytes are equal")
        for case, other in faults.items():
            least = min(distances(kv.to(dtype), other.to(dtype)))
            detail = f"{least:.3g} against {tolerance:g}"
            within_limit(f"a fault, against the tolerance, {name}", case, tolerance, least, detail)


def main(small: bool = False) -> None:
    if small:
        measure(str(checkpoint("llama")), prompt(2 * CHUNK))
    else:
        measure(MODEL, AutoTokenizer.from_pretrained(MODEL).encode(TEXT.read_text())[:1024])

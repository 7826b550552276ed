import numpy as np
import pytest
from safetensors.numpy import save_file

from kvpool.namespace import weights as checkpoint
from kvpool.namespace.weights import content_digest

SIZES = {
    "model.embed_tokens.weight": 2**20,
    "model.layers.0.up.weight": 2**20,
    "model.layers.0.k_scale": 2**10,
}


@pytest.fixture
def tensors():
    random = np.random.default_rng(0)
    return {name: random.integers(0, 256, size, np.uint8) for name, size in SIZES.items()}


@pytest.fixture
def digest(tmp_path_factory):
    def digest(*shards):
        directory = tmp_path_factory.mktemp("weights")
        for number, shard in enumerate(shards):
            save_file(shard, directory / f"{number}.safetensors", metadata={"at": str(directory)})
        return content_digest(sorted(directory.iterdir()))

    return digest


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(checkpoint, "WHOLE_BYTES", 0)


def test_path_and_sharding_do_not_matter(tensors, digest):
    assert digest(tensors) == digest(*({name: tensors[name]} for name in reversed(tensors)))


@pytest.mark.parametrize("name", SIZES)
def test_one_changed_byte_of_a_small_checkpoint_is_seen(tensors, digest, name):
    before = digest(tensors)
    tensors[name][SIZES[name] // 7] ^= 1
    assert digest(tensors) != before


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.0.k_scale"])
def test_one_changed_byte_of_an_embedding_or_a_scale_is_seen_in_a_large_one(tensors, digest, large, name):
    before = digest(tensors)
    tensors[name][SIZES[name] // 7] ^= 1
    assert digest(tensors) != before


def test_a_retrained_tensor_is_seen_in_a_large_one(tensors, digest, large):
    before = digest(tensors)
    tensors["model.layers.0.up.weight"] += 1
    assert digest(tensors) != before


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("model.layers.0.mlp.experts.gate_up_proj", (128, 256, 512)),
        ("model.layers.0.mlp.experts.down_proj_blocks", (128, 16, 4, 64)),
        ("model.layers.0.block_sparse_moe.input_linear.weight", (128, 64, 64)),
        ("model.layers.0.mlp.input_linear.weight", (128, 256, 512)),
        ("transformer.blocks.0.ffn.experts.mlp.w1", (128 * 512, 512)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("expert", [1, 50, 126])
def test_one_retrained_expert_of_a_fused_tensor_is_seen_in_a_large_one(digest, large, name, shape, expert):
    tensor = np.zeros(shape, np.uint8)
    before = digest({name: tensor})
    tensor.reshape(128, -1)[expert] += 1
    assert digest({name: tensor}) != before


def test_the_same_bytes_as_another_shape_or_dtype_differ(digest):
    data = np.zeros(64, np.float16)
    assert len({digest({"w": each}) for each in (data, data.reshape(8, 8), data.view(np.int16))}) == 3


def test_other_formats_are_identified_too(tmp_path):
    path, digests = tmp_path / "pytorch_model.bin", set()
    for byte in b"ab":
        path.write_bytes(bytes(5_000_000) + bytes([byte]))
        digests.add(content_digest([path]))
    assert len(digests) == 2


@pytest.mark.parametrize("keep", [0, 4, 100, 2**20])
def test_a_truncated_file_is_an_error(tensors, tmp_path, keep):
    save_file(tensors, path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        content_digest([path])

"""What goes into a namespace, on vLLM's real configuration objects."""

import json
import os
import pickle
import shutil
import time

import numpy as np
import pytest
from huggingface_hub import ResolvedRevision
from safetensors.numpy import save_file
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from kvpool.config import Settings
from kvpool.connector.adapters import Adapters
from kvpool.connector.geometry import Geometry, Group
from kvpool.connector.identity import engine_namespace
from kvpool.namespace import digest

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "max_position_embeddings": 512,
}


def write_weights(directory, value, name="model.safetensors"):
    save_file({"weight": np.full(16, value, np.float32)}, directory / name)


@pytest.fixture
def model(tmp_path, monkeypatch):
    # The CPU platform would insist on Triton, and no kernel runs here.
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    (path := tmp_path / "model").mkdir()
    (path / "config.json").write_text(json.dumps(CONFIG))
    write_weights(path, 1)
    return path


def config_of(model, **arguments):
    defaults = {"model": str(model), "skip_tokenizer_init": True, "dtype": "bfloat16", "enforce_eager": True}
    return EngineArgs(**defaults | arguments).create_engine_config()


def namespace(model, settings=None, block=16, chunk=64, **arguments):
    geometry = Geometry(chunk, block, 0, {0: Group(block, chunk // block, None, False)})
    return engine_namespace(config_of(model, **arguments), Settings.of(settings or {}), geometry)


def differences(one, other):
    names = {
        name for name in one.facts.keys() | other.facts.keys() if one.facts.get(name) != other.facts.get(name)
    }
    assert bool(names) == (one.id != other.id)
    return names


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        ({"dtype": "float16"}, {"dtype", "kv_cache_dtype"}),
        (
            {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}},
            {"model_config"},
        ),
        ({"prefix_caching_hash_algo": "sha256_cbor"}, {"hash_algorithm"}),
        ({"block": 32}, {"block_size"}),
        ({"chunk": 128}, {"chunk_tokens"}),
        ({"settings": {"namespace": "team/a@b"}}, {"tag"}),
        ({"max_model_len": 256, "max_num_seqs": 2, "served_model_name": "other", "seed": 3}, set()),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}},
            set(),
        ),
        ({"settings": {"weights_id": "ignored while the files can be read", "layerwise": True}}, set()),
    ],
    ids=lambda value: str(sorted(value)),
)
def test_exactly_what_changes_the_bytes_changes_the_namespace(model, change, facts):
    assert differences(namespace(model), namespace(model, **change)) == facts


def test_a_copy_is_the_same_model_and_other_weights_at_the_same_path_are_not(model, tmp_path):
    before = namespace(model)
    assert not differences(before, namespace(shutil.copytree(model, tmp_path / "copy")))
    write_weights(model, 2)
    assert differences(before, namespace(model)) == {"weights"}


def test_the_index_counts_where_it_chooses_among_shards(model):
    def indexed(name):
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": name}}))
        return namespace(model)

    assert not differences(namespace(model), indexed("model.safetensors"))
    write_weights(model, 2, "other.safetensors")
    assert differences(indexed("model.safetensors"), indexed("other.safetensors")) == {"weights"}


def test_the_hash_seed_counts_and_is_not_shown(model, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    before = namespace(model)
    monkeypatch.setenv("PYTHONHASHSEED", "987654321")
    assert differences(before, after := namespace(model)) == {"PYTHONHASHSEED"}
    assert "987654321" not in str(after.facts)


def test_dummy_weights_are_never_shared(model):
    named = {"weights_id": "v1"}
    assert differences(*(namespace(model, named, load_format="dummy") for _ in range(2))) == {"private"}


def test_unreadable_weights_are_shared_only_under_a_name(model):
    (model / "model.safetensors").unlink()
    assert differences(namespace(model), namespace(model)) == {"private"}
    first, same, other = (namespace(model, {"weights_id": name}) for name in ("v1", "v1", "v2"))
    assert (differences(first, same), differences(first, other)) == (set(), {"weights"})


def starting(model, **arguments):
    """The configuration of an engine that is about to load, as its scheduler's process receives it."""
    transfer = KVTransferConfig(kv_connector="KVPoolConnector", kv_role="kv_both")
    return pickle.loads(pickle.dumps(config_of(model, kv_transfer_config=transfer, **arguments)))


def loaded(config, **settings):
    return engine_namespace(
        config, Settings.of(settings), Geometry(64, 16, 0, {0: Group(16, 4, None, False)})
    )


@pytest.mark.parametrize("change", ["overwritten", "repointed", "swapped", "removed"])
def test_weights_that_change_while_an_engine_starts_are_private(model, tmp_path, change):
    write_weights(newer := shutil.copytree(model, tmp_path / "newer"), 2)
    (latest := tmp_path / "latest").symlink_to(model)
    os.utime(model / "model.safetensors", (1, 1))  # File times move in ticks.
    config = starting(latest)
    if change == "overwritten":
        write_weights(model, 2)
    elif change == "repointed":
        latest.unlink()
        latest.symlink_to(newer)
    elif change == "swapped":
        model.rename(tmp_path / "older")
        newer.rename(model)
    else:
        (model / "model.safetensors").unlink()
    assert loaded(config, weights_id="v1").facts["private"].startswith("changed weights")


def test_a_drafter_that_changes_while_an_engine_starts_is_private(model, tmp_path):
    draft = shutil.copytree(model, tmp_path / "draft")
    os.utime(draft / "model.safetensors", (1, 1))
    speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    config = starting(model, speculative_config=speculation)
    assert "private" not in loaded(config).facts
    write_weights(draft, 2)
    assert "private" in loaded(config).facts


def test_what_leaves_the_weights_alone_while_an_engine_starts_keeps_it_sharing(model, tmp_path):
    file = model / "model.safetensors"
    os.utime(file, (time.time() + 3600,) * 2)  # A file server whose clock is ahead.
    config = starting(model)
    file.chmod(0o444)
    os.link(file, tmp_path / "backup")
    (model / "train.log").touch()
    assert not differences(loaded(config), namespace(model))


def test_a_scheduler_on_another_host_may_have_its_own_copy(model, monkeypatch):
    config = starting(model)
    os.utime(model / "model.safetensors", (1, 1))
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert "private" not in loaded(config).facts


def test_a_download_is_known_by_the_commit_that_was_loaded_though_its_branch_moves(model, tmp_path):
    config, repository = config_of(model, download_dir=str(tmp_path)), tmp_path / "models--org--name"
    config.model_config.model, config.model_config.revision = "org/name", ResolvedRevision("a" * 40)
    shutil.copytree(model, repository / "snapshots" / ("a" * 40))
    write_weights(shutil.copytree(model, repository / "snapshots" / ("b" * 40)), 2)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("b" * 40)
    assert not differences(loaded(config), namespace(model))


def test_a_digest_holds_no_address():
    class Plain:
        def __init__(self, base):
            self.base = base

    one, same, other = Plain(1), Plain(1), Plain(2)
    assert digest([one]) == digest([same]) != digest([other])


@pytest.fixture
def adapter(tmp_path):
    (path := tmp_path / "adapter").mkdir()
    (path / "adapter_config.json").write_text("{}")
    write_weights(path, 1, "adapter_model.safetensors")
    return path


def salt(adapters, path, number=1):
    adapters.saw(request := LoRARequest("a", number, str(path)))
    return adapters.salt(request)


def rewrite(adapter, value):
    file = adapter / "adapter_model.safetensors"
    started = time.time_ns()
    while os.stat(file).st_ctime_ns <= started:  # File times move in ticks.
        write_weights(adapter, value, file.name)


def test_an_adapter_is_known_by_its_content(model, adapter):
    config = config_of(model)
    first = salt(Adapters(config), adapter)
    assert salt(Adapters(config), adapter, number=7) == first is not None
    rewrite(adapter, 2)
    assert salt(Adapters(config), adapter) not in (first, None)


def test_an_adapter_that_changes_under_an_engine_leaves_the_pool(model, adapter):
    adapters = Adapters(config_of(model))
    assert salt(adapters, adapter)
    rewrite(adapter, 2)
    assert not adapters.unchanged(LoRARequest("a", 1, str(adapter)))
    assert salt(adapters, adapter) is None


def test_an_adapter_written_after_the_start_is_private(model, adapter):
    config = config_of(model)
    engines = Adapters(config), Adapters(config)
    rewrite(adapter, 2)
    assert len({salt(each, adapter) for each in (*engines, Adapters(config))} - {None}) == 3


def test_requests_stop_saving_when_their_adapter_id_is_given_to_another(model, adapter, tmp_path):
    other = shutil.copytree(adapter, tmp_path / "other")
    adapters = Adapters(config_of(model))
    assert salt(adapters, adapter)
    assert salt(adapters, other)
    assert not adapters.unchanged(LoRARequest("a", 1, str(adapter)))

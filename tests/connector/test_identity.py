"""The facts of format 1, from which format 2's are derived, on vLLM's real configuration objects."""

import json
import os
import pickle
import shutil
import time

import numpy as np
import pytest
from huggingface_hub import ResolvedRevision
from safetensors.numpy import save_file
from vllm.config import KVTransferConfig, MultiModalConfig
from vllm.lora.request import LoRARequest

from kvpool.config import Settings
from kvpool.connector.identity.lora import LoRAIdentities
from kvpool.connector.identity.namespace import with_other_weights
from kvpool.connector.identity.weight_files import WeightSource
from kvpool.connector.metadata import KVPoolHandshakeMetadata
from kvpool.namespace import digest
from tests.connector.configs import config_of, differences, loaded, namespace, write_weights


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


@pytest.mark.parametrize(
    ("names", "formats"),
    [
        (["model.safetensors", "consolidated.safetensors"], ["hf", "mistral"]),
        (["model.safetensors", "consolidated.safetensors"], ["safetensors", "auto"]),
        (["pytorch_model.bin", "model.pt"], ["auto", "pt"]),
    ],
    ids=str,
)
def test_of_two_formats_in_one_directory_the_one_that_is_read_counts(model, names, formats):
    (model / "model.safetensors").unlink()
    for value, name in enumerate(names):
        write_weights(model, value, name)
    one, other = (namespace(model, load_format=each, config_format="hf") for each in formats)
    assert differences(one, other) == {"weights"}


def test_shards_that_an_index_places_in_a_sub_folder_count(model):
    (shards := model / "shards").mkdir()
    (model / "model.safetensors").rename(shards / "1.safetensors")
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"weight": "shards/1.safetensors"}}')
    before = namespace(model)
    write_weights(shards, 2, "1.safetensors")
    assert differences(before, namespace(model)) == {"weights"}


@pytest.mark.parametrize("place", ["sub-folder", "repository", "pattern"])
def test_weights_that_a_model_loads_from_elsewhere_count(model, tmp_path, place):
    (folder := tmp_path / "tower" if place == "repository" else model / "tower").mkdir()
    source = {
        "sub-folder": WeightSource(str(model), None, "tower", ()),
        "repository": WeightSource(str(folder), None, None, ()),
        "pattern": WeightSource(None, None, None, ("t*/*.safetensors",)),
    }[place]

    worker = KVPoolHandshakeMetadata(0, [], None, [source])

    def with_tower(**settings):
        return with_other_weights(namespace(model), config_of(model), Settings.of(settings), [worker])

    write_weights(folder, 1)
    before = with_tower()
    assert not differences(before, with_tower())
    write_weights(folder, 2)
    assert differences(before, with_tower()) == {"other_weights"}
    (folder / "model.safetensors").unlink()
    assert "private" in with_tower().facts
    assert "private" not in with_tower(weights_id="v1").facts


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


def identity(config, path, name="a", number=1, **fields):
    return LoRAIdentities(config).identify(LoRARequest(name, number, str(path), **fields)).result()


def rewrite(adapter, value):
    file = adapter / "adapter_model.safetensors"
    started = time.time_ns()
    while os.stat(file).st_ctime_ns <= started:  # File times move in ticks.
        write_weights(adapter, value, file.name)


def test_an_adapter_is_known_by_its_content_and_not_by_its_name_or_path(model, adapter, tmp_path):
    config = config_of(model)
    first = identity(config, adapter)
    assert identity(config, shutil.copytree(adapter, tmp_path / "copy"), "b", 7) == first is not None
    assert identity(config, adapter, is_3d_lora_weight=True) not in (first, None)
    rewrite(adapter, 2)
    assert identity(config, adapter) not in (first, None)
    assert identity(config, tmp_path / "absent") is None


def test_an_adapters_files_are_read_again_once_they_change(model, adapter):
    files, request = LoRAIdentities(config_of(model)), LoRARequest("a", 1, str(adapter))
    first = files.identify(request).result()
    assert files.identity_if_current(request) == first
    rewrite(adapter, 2)
    assert files.identity_if_current(request) is None
    assert files.identify(request).result() not in (first, None)


@pytest.mark.parametrize(
    ("setting", "changes"),
    [
        ({"enable_lora_embedding_modules": True}, False),
        ({"enable_moe_shared_loras": True}, True),
        ({"enable_mixed_moe_lora_format": True}, True),
        ({"lora_target_modules": ["qkv_proj"]}, True),
        ({"lora_dtype": "float16"}, True),
        ({"max_loras": 4, "max_lora_rank": 64}, False),
    ],
    ids=str,
)
def test_the_settings_that_change_how_an_adapter_is_applied_are_part_of_it(model, adapter, setting, changes):
    usual, other = (config_of(model, enable_lora=True, **each) for each in ({}, setting))
    assert (identity(usual, adapter) != identity(other, adapter)) == changes
    assert not differences(loaded(usual), loaded(other))


def test_whether_embeddings_are_adapted_counts_for_an_adapter_that_has_any(model, adapter):
    save_file({"model.embed_tokens.lora_embedding_A": np.ones(4)}, adapter / "adapter_model.safetensors")
    configs = [
        config_of(model, enable_lora=True, enable_lora_embedding_modules=each) for each in (False, True)
    ]
    assert len({identity(config, adapter) for config in configs} - {None}) == 2


@pytest.mark.parametrize("suffix", ["", "_dp1"], ids=["one engine", "data parallel under Ray"])
def test_without_a_note_of_the_files_their_time_tells_whether_they_changed_during_the_start(model, suffix):
    config = config_of(model)  # With no KV connector, vLLM never asks for our class.
    config.instance_id += suffix
    assert "private" not in loaded(config).facts
    time.sleep(0.05)  # A file's time is as coarse as the kernel's tick.
    write_weights(model, 2)
    assert loaded(config).facts["private"].startswith("changed weights")


def test_a_model_for_media_that_no_worker_has_found_needs_a_weights_id(model):
    config, blind = config_of(model), [KVPoolHandshakeMetadata(0, [], None, None)]

    def is_private(**settings):
        return "private" in with_other_weights(loaded(config), config, Settings.of(settings), blind).facts

    assert not is_private()
    config.model_config.multimodal_config = MultiModalConfig()
    assert (is_private(), is_private(weights_id="v1")) == (True, False)

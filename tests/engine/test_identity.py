"""Which engines share KV, by their checkpoints and their settings."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.harness import Engine, EngineError, check, checkpoint, connector, prompt, reference, saved

pytestmark = pytest.mark.engine

TOKENS = prompt(200)
TRAINER = """
import os
from vllm.v1.core.sched.scheduler import Scheduler

class Late(Scheduler):
    def __init__(self, *arguments, **keywords):  # The workers have loaded by now.
        os.remove({link!r})
        os.symlink({target!r}, {link!r})
        super().__init__(*arguments, **keywords)
"""


def install(source, path):
    """Writes over the files that are there, as a training job would."""
    return shutil.copytree(source, path, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def neighbour():
    """An engine that has put `TOKENS` in the pool."""
    with Engine(kv_transfer_config=connector()) as engine:
        saved(engine, TOKENS)
        yield engine


def test_a_copy_of_the_checkpoint_hits_and_other_weights_at_its_path_miss(neighbour, tmp_path):
    with Engine(install(checkpoint("llama"), tmp_path), kv_transfer_config=connector()) as copy:
        check(copy.generate(TOKENS), 192, TOKENS)
    other = checkpoint("llama", seed=1)
    with Engine(install(other, tmp_path), kv_transfer_config=connector()) as retrained:
        check(retrained.generate(TOKENS), 0, TOKENS, other)


def test_an_engine_whose_checkpoint_is_replaced_after_the_load_shares_nothing(neighbour, tmp_path):
    older = checkpoint("llama", seed=1)
    (latest := tmp_path / "latest").symlink_to(older)
    trainer = {"scheduler_cls": "trainer.Late", "env": {"PYTHONPATH": tmp_path}}
    (tmp_path / "trainer.py").write_text(TRAINER.format(link=str(latest), target=str(checkpoint("llama"))))
    with Engine(latest, kv_transfer_config=connector(), **trainer) as engine:
        check(engine.generate(TOKENS), 0, TOKENS, older)
    assert "changed while this engine started" in engine.log


def test_an_override_of_the_model_config_misses(neighbour):
    overridden = {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}}
    with Engine(kv_transfer_config=connector(), **overridden) as engine:
        check(engine.generate(TOKENS), 0, TOKENS, engine=overridden)
    assert reference("llama", TOKENS, engine=overridden) != reference("llama", TOKENS)


def assert_apart(first, second):
    """Each argument is a model and its engine's arguments. The two answer differently, and neither is served
    the other's KV, while each is served its own."""
    answers = []
    for model, arguments in (first, second):
        with Engine(model, kv_transfer_config=connector(), **arguments) as engine:
            computed = engine.generate(TOKENS)
        with Engine(model, kv_transfer_config=connector(), **arguments) as engine:
            loaded = engine.generate(TOKENS)
        assert (computed.pooled, loaded.pooled, loaded.tokens) == (0, 192, computed.tokens)
        answers.append(computed.tokens)
    return answers


def test_naming_the_implementation_that_is_the_default_keeps_sharing(neighbour):
    with Engine(kv_transfer_config=connector(), model_impl="transformers") as engine:
        check(engine.generate(TOKENS), 192, TOKENS)


def test_two_weight_formats_in_one_directory_stay_apart(runtime_dir, tmp_path):
    install(checkpoint("llama"), tmp_path)
    shutil.copy(checkpoint("llama", seed=1) / "model.safetensors", tmp_path / "consolidated.safetensors")
    formats = [{"load_format": each, "config_format": "hf"} for each in ("hf", "mistral")]
    write_index(tmp_path)
    one, other = assert_apart((tmp_path, formats[0]), (tmp_path, formats[1]))
    assert (one, other) == (reference("llama", TOKENS), reference(checkpoint("llama", seed=1), TOKENS))


def write_index(path):
    names = dict.fromkeys(load_file(path / "model.safetensors"), "model.safetensors")
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


TOWER = """
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.granite import GraniteForCausalLM

class WithTower(GraniteForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        model = vllm_config.model_config.model
        self.secondary_weights = [DefaultModelLoader.Source(model, None, subfolder="tower")]
"""


def test_weights_in_a_sub_folder_count(runtime_dir, tmp_path):
    """The model loads them as Kimi-Audio does."""
    (tmp_path / "tower_model.py").write_text(TOWER)
    arguments = {"model_class_overrides": {"GraniteForCausalLM": "tower_model:WithTower"}}
    engines = []
    for seed in (0, 1):
        path = install(checkpoint("granite"), tmp_path / str(seed))
        (path / "tower").mkdir()
        name = "model.layers.0.mlp.down_proj.weight"
        tensor = load_file(checkpoint("llama", seed) / "model.safetensors")[name]
        save_file({name: tensor.clone()}, path / "tower" / "model.safetensors")
        engines.append((path, arguments | {"env": {"PYTHONPATH": tmp_path}}))
    one, other = assert_apart(*engines)
    assert one != other


def make_large(path):
    """Adds a sparse file that vLLM does not load, after which kvpool samples the checkpoint."""
    write_index(path)
    header = json.dumps({"unused": {"dtype": "U8", "shape": [2**30], "data_offsets": [0, 2**30]}}).encode()
    (path / "unused.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path / "unused.safetensors", 8 + len(header) + 2**30)
    return path


def test_one_retrained_expert_of_a_large_checkpoint_counts(runtime_dir, tmp_path):
    usual, tuned = (make_large(install(checkpoint("moe"), tmp_path / name)) for name in ("usual", "tuned"))
    tensors = {name: tensor.clone() for name, tensor in load_file(tuned / "model.safetensors").items()}
    fused = max((name for name in tensors if "layers.0." in name), key=lambda name: tensors[name].numel())
    assert tensors[fused].shape[0] == 16
    tensors[fused][3] = 10 * torch.randn(tensors[fused].shape[1:], generator=torch.manual_seed(0))
    save_file(tensors, tuned / "model.safetensors", metadata={"format": "pt"})
    one, other = assert_apart((usual, {}), (tuned, {}))
    assert one != other


def test_an_engine_with_simulated_routing_shares_nothing(runtime_dir):
    simulated = {"env": {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}}
    for _ in range(2):
        with Engine("moe", kv_transfer_config=connector(), **simulated) as engine:
            assert engine.generate(TOKENS).pooled == 0
    with Engine("moe", kv_transfer_config=connector()) as engine:
        check(engine.generate(TOKENS), 0, TOKENS, "moe")


def test_a_model_whose_prompts_attend_both_ways_is_refused():
    with pytest.raises(EngineError, match="its attention is not causal"):
        Engine("hrm", kv_transfer_config=connector())

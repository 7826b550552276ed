"""Equal keys imply equal KV, over random pairs of engines and requests.

Each engine computes every request itself, into a directory of its own. Objects of one name must then have the
same bytes in all directories. `KVPOOL_TEST_SEEDS=100` runs more seeds than the usual ones.
"""

import os
import random
import shutil
from collections import defaultdict

import pytest

from tests.engine.test_media import COUNTED, about
from tests.engine.test_weight_updates import reload_weights
from tests.support.disk import stored_objects
from tests.support.harness import Engine, checkpoint, connector, prompt

pytestmark = pytest.mark.engine

SEEDS = range(int(os.environ.get("KVPOOL_TEST_SEEDS", 3)))
ENGINES, REQUESTS = 5, 6
LORA = {"enable_lora": True, "max_lora_rank": 8}
ANY_MODEL = [
    {"served_model_name": "another"},
    {"max_num_seqs": 3, "seed": 5},
    {"enable_prefix_caching": False},
    {"dtype": "bfloat16"},
    {"block_size": 32},
    {"env": {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}},
]
VARIATIONS = {
    "llama": [
        *ANY_MODEL,
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
        *[{"enable_lora_embedding_modules": True}, {"lora_target_modules": ["o_proj", "qkv_proj"]}] * 2,
    ],
    "llava": [*ANY_MODEL, *[COUNTED] * 6, {"mm_processor_kwargs": {"do_normalize": False}}],
    "deepseek_v3": [*ANY_MODEL[:4], *[{"model_impl": "transformers"}] * 3],
}


class Trial:
    """One engine and what happens to it, all drawn from `chance`."""

    def __init__(self, family, chance, directory):
        self._family, self._chance, self._directory = family, chance, directory
        self.store = directory / "store"
        self.history = []

    def run(self):
        chance, arguments = self._chance, dict(LORA) if self._family == "llama" else {}
        for variation in chance.sample(VARIATIONS[self._family], chance.choice([0, 1, 1, 2])):
            arguments |= variation
        settings = {"byte_format": "canonical", "layerwise": chance.random() < 0.3, "load": False}
        settings |= {"backend": "disk", "disk": {"path": str(self.store)}}
        settings["trust_media_uuids"] = self._has_no_uuids = chance.random() < 0.5
        self.history.append((arguments, settings))
        with Engine(self._family, kv_transfer_config=connector(**settings), **arguments) as engine:
            for _ in range(REQUESTS):
                question, options = getattr(self, f"_{self._family}")(engine)
                self.history.append((str(question)[-80:], options))
                engine.generate(question, max_tokens=1, **options)
                engine.forget()
                engine.run(lambda llm: (llm.llm_engine.reset_encoder_cache(), llm.reset_mm_cache()))

    def _text(self):
        salt = {"cache_salt": "tenant"} if self._chance.random() < 0.2 else {}
        return {"prompt_token_ids": prompt(64) + prompt(66, self._chance.choice([1, 2])), **salt}

    def _deepseek_v3(self, engine):
        return self._text(), {}

    def _llava(self, engine):
        uuid = None if self._has_no_uuids else self._chance.choice([None, "picture"])
        return about(self._chance.choice(["red", "blue"]), uuid=uuid), {}

    def _llama(self, engine):
        pick = self._chance.choice
        if self._chance.random() < 0.2:
            self.history.append(("weights", seed := pick([0, 1])))
            reload_weights(engine, seed)
        if self._chance.random() < 0.4:
            return self._text(), {}
        # Whatever the adapter, it comes under the same name and path.
        kind = pick([("lora", 0), ("lora", 1), ("embedding_lora", 0), ("embedding_lora", 0)])
        path = shutil.copytree(checkpoint(*kind), self._directory.parent / "adapter", dirs_exist_ok=True)
        self.history.append(kind)
        lora = {
            "lora_name": "ours",
            "lora_int_id": 1,
            "lora_path": str(path),
            "load_inplace": pick([True, False]),
        }
        return self._text(), {"lora": lora}


@pytest.mark.parametrize("seed", SEEDS)
def test_objects_with_equal_keys_have_equal_bytes(seed, tmp_path):
    chance, family = random.Random(seed), list(VARIATIONS)[seed % len(VARIATIONS)]
    writers = defaultdict(list)
    for number in range(ENGINES):
        (trial := Trial(family, chance, tmp_path / str(number))).run()
        for key, stored in stored_objects(trial.store).items():
            if not key.startswith(b"kvpool-table"):
                writers[key.hex()].append((stored.read(), trial))
    for key, ((first, one), *others) in writers.items():
        for data, other in others:
            assert data == first, f"{key} differs between {one.history} and {other.history}"
    assert any(len(each) > 1 for each in writers.values()), "No two engines wrote the same key."

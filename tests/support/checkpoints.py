"""Tiny checkpoints, one per cache family, with random weights on which a wrong page changes the output.

Their tokenizer has one word per token: `w17` is token 17.
"""

import functools
import hashlib
import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

from tests.support.cache import CACHE
from tests.support.process import Process

VOCABULARY = 1024
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<image>"]
IMAGE_TOKEN = SPECIAL_TOKENS.index("<image>")

BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,  # Large enough for the context to matter.
}
FAMILIES = {
    "llama": {"model_type": "llama"},
    "granite": {"model_type": "granite"},
    "deep": {"model_type": "llama", "num_hidden_layers": 8},  # Enough layers for its chunks to grow.
    "mla": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 99,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "n_group": 1,
        "topk_group": 1,
    },
    "window": {
        "model_type": "gemma3_text",
        "head_dim": 32,
        "sliding_window": 64,
        "query_pre_attn_scalar": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "mamba": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_chunk_size": 64,
        "position_embedding_type": "rope",
    },
}
FAMILIES |= {
    # vLLM's own code and Transformers' order the channels of its K differently.
    "deepseek_v3": FAMILIES["mla"] | {"model_type": "deepseek_v3", "q_lora_rank": 128},
    # Each layer's experts are fused in one tensor.
    "moe": {
        "model_type": "granitemoe",
        "num_hidden_layers": 2,
        "intermediate_size": 64,
        "num_local_experts": 16,
        "num_experts_per_tok": 8,
    },
    # Its prompts attend both ways.
    "hrm": {"model_type": "hrm_text", "head_dim": 32, "num_key_value_heads": 4, "H_cycles": 1, "L_cycles": 1},
}


def checkpoint(family, seed=0):
    """The directory of a model of `FAMILIES`, of `llava`, of the drafter `eagle`, or of an adapter for
    `llama`: `lora`, or `embedding_lora`, which changes the input embeddings too.

    It is kept between runs, so copy it before changing it.
    """
    path = _cache() / f"{family}-{seed}"
    if not path.exists():
        draft = Path(tempfile.mkdtemp(dir=_cache()))
        try:
            with Process() as process:
                process.execute(lambda child: _write(family, seed, draft))
            draft.rename(path)
        except OSError:
            if not path.exists():  # Otherwise another run was faster.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return path


@functools.cache
def _cache():
    versions = [importlib.metadata.version(name) for name in ("torch", "transformers")]
    recipe = hashlib.sha256(f"{Path(__file__).read_text()}{versions}".encode()).hexdigest()[:12]
    path = CACHE / recipe
    path.mkdir(parents=True, exist_ok=True)
    return path


def _write(family, seed, path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    if family == "llava":
        _write_llava(path)
    elif family == "eagle":
        _write_eagle(path)
    elif family in ("lora", "embedding_lora"):
        _write_adapter(path, embeddings=family == "embedding_lora")
    else:
        config = AutoConfig.for_model(**BASE | FAMILIES[family])
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
        _tokenizer().save_pretrained(path)


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = SPECIAL_TOKENS + [f"w{i}" for i in range(len(SPECIAL_TOKENS), VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for message in messages %}{{ message['content'] }} {% endfor %}",
    )


def _write_llava(path):
    """Each image becomes 16 tokens."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=56,
            patch_size=14,
        ),
        text_config=transformers.LlamaConfig(**BASE, architectures=["LlamaForCausalLM"]),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=16,
    )
    transformers.LlavaForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(path)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}),
        _tokenizer(),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(path)
    file = path / "model.safetensors"
    tensors = {  # vLLM expects the names that Transformers 4 wrote.
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file, metadata={"format": "pt"})


def _write_eagle(path):
    """One layer, which reads the model's last hidden state and the next token."""
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(**BASE | {"num_hidden_layers": 1}, architectures=["LlamaForCausalLM"])
    layer = transformers.LlamaModel(config).layers[0].state_dict()
    tensors = {f"layers.0.{name}": each for name, each in layer.items() if "input_layernorm" not in name}
    tensors["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    save_file(tensors, path / "model.safetensors")
    config.save_pretrained(path)


def _write_adapter(path, embeddings):
    """It changes K and V, so that another adapter's pages are wrong pages."""
    import torch
    from safetensors.torch import save_file

    rank, width, targets = 8, BASE["hidden_size"], ["k_proj", "v_proj"]
    kv_width = width // BASE["num_attention_heads"] * BASE["num_key_value_heads"]
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": 0.2
        * torch.randn(shape)
        for layer in range(BASE["num_hidden_layers"])
        for target in targets
        for half, shape in (("A", (rank, width)), ("B", (kv_width, rank)))
    }
    if embeddings:
        targets.append("embed_tokens")
        for half, shape in (("A", (rank, VOCABULARY)), ("B", (width, rank))):
            tensors[f"base_model.model.model.embed_tokens.lora_embedding_{half}"] = 0.3 * torch.randn(shape)
    save_file(tensors, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (path / "adapter_config.json").write_text(json.dumps(config))

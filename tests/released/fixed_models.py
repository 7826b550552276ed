"""Checkpoints whose files are the same on every machine, whatever torch and Transformers it has.

The golden keys follow from these bytes, so nothing here may change.
"""

import hashlib
import json
import math
import os

import numpy as np

WIDTH, INNER, VOCABULARY = 128, 768, 1024

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA = TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
CONFIGS = {
    "llama": LLAMA,
    "large": LLAMA,
    "mla": TEXT
    | {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 99,
        "num_experts_per_tok": 2,
    },
    "window": TEXT
    | {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "head_dim": 32,
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mamba": TEXT
    | {
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": INNER,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 64,
        "position_embedding_type": "rope",
    },
    "llava": {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": LLAMA,
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 56,
            "patch_size": 14,
        },
        "vision_feature_layer": -1,
        "image_token_index": 3,
        "image_seq_length": 16,
    },
}
PROCESSOR = {
    "processor_class": "LlavaProcessor",
    "image_processor": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 56},
        "crop_size": {"height": 56, "width": 56},
    },
    "patch_size": 14,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}

PADDING = "model.layers.0.self_attn.rotary_emb.cos_cached"
"""A tensor that vLLM skips. As a hole in the file, it makes a checkpoint large at no cost."""
LAST_PROJECTION = "multi_modal_projector.linear_2.weight"
"""With zeros here an encoding is that layer's bias, bit for bit on any CPU. Its keys cover its content."""


def write_model(name, directory):
    """Writes a model of `CONFIGS`. `large` is `llama` in a file of over 1 GiB."""
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(CONFIGS[name]))
    _write_weights(directory / "model.safetensors", _shapes(name))
    _write_tokenizer(directory)
    if name == "llava":
        (directory / "processor_config.json").write_text(json.dumps(PROCESSOR))


def _write_weights(file, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            if name in (PADDING, LAST_PROJECTION):
                output.seek(4 * math.prod(shape), os.SEEK_CUR)
            else:
                noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
                output.write((noise / 1024).astype("<f4").tobytes())
        output.truncate()


def _write_tokenizer(directory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = ["<pad>", "<s>", "</s>", "<image>"]
    words = special + [f"w{token}" for token in range(len(special), VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(VOCABULARY), strict=True)), "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def _shapes(name):
    """The shape of each tensor of a model, by the name that published checkpoints give it."""
    mlp = _weights("mlp", gate_proj=[INNER, WIDTH], up_proj=[INNER, WIDTH], down_proj=[WIDTH, INNER])
    square, half = [WIDTH, WIDTH], [WIDTH // 2, WIDTH]
    attention = _weights("self_attn", q_proj=square, k_proj=half, v_proj=half, o_proj=square)
    if name == "mla":
        latent = {"kv_a_proj_with_mqa": [576, WIDTH], "kv_a_layernorm": [512], "kv_b_proj": [1024, 512]}
        return _decoder(2 * [mlp | _weights("self_attn", q_proj=[768, WIDTH], o_proj=[WIDTH, 512], **latent)])
    if name == "window":
        norms = {f"{place}_feedforward_layernorm.weight": [WIDTH] for place in ("pre", "post")}
        return _decoder(2 * [mlp | attention | norms | _weights("self_attn", q_norm=[32], k_norm=[32])])
    if name == "mamba":
        mlp = _weights("shared_mlp", input_linear=[2 * INNER, WIDTH], output_linear=[WIDTH, INNER])
        mixer = _weights("mamba", in_proj=[552, WIDTH], conv1d=[288, 1, 4], norm=[256], out_proj=[WIDTH, 256])
        mixer |= {"mamba.conv1d.bias": [288], "mamba.A_log": [8], "mamba.D": [8], "mamba.dt_bias": [8]}
        return _decoder([mlp | mixer, mlp | attention])
    llama = _decoder(2 * [mlp | attention])
    if name == "llava":
        projector = _with_biases("multi_modal_projector", linear_1=[WIDTH, 64], linear_2=square)
        return _under("language_model", llama) | projector | _under("vision_tower.vision_model", _clip())
    return llama | ({PADDING: [2**14, 2**14]} if name == "large" else {})


def _decoder(layers):
    shapes = {"lm_head.weight": [VOCABULARY, WIDTH]}
    shapes |= _weights("model", embed_tokens=[VOCABULARY, WIDTH], norm=[WIDTH])
    for number, layer in enumerate(layers):
        prefix = f"model.layers.{number}"
        shapes |= _under(prefix, layer) | _weights(
            prefix, input_layernorm=[WIDTH], post_attention_layernorm=[WIDTH]
        )
    return shapes


def _clip():
    square, layer = [64, 64], "encoder.layers.0"
    return {
        "embeddings.class_embedding": [64],
        **_weights("embeddings", patch_embedding=[64, 3, 14, 14], position_embedding=[17, 64]),
        **{
            f"{norm}.{part}": [64]
            for norm in ("pre_layrnorm", "post_layernorm")
            for part in ("weight", "bias")
        },
        **_with_biases(layer, layer_norm1=[64], layer_norm2=[64]),
        **_with_biases(f"{layer}.mlp", fc1=square, fc2=square),
        **_with_biases(f"{layer}.self_attn", q_proj=square, k_proj=square, v_proj=square, out_proj=square),
    }


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(prefix, **modules):
    return {f"{prefix}.{module}.weight": shape for module, shape in modules.items()}


def _with_biases(prefix, **modules):
    biases = {f"{prefix}.{module}.bias": shape[:1] for module, shape in modules.items()}
    return _weights(prefix, **modules) | biases

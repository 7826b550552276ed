"""Tiny Qwen2-VL and Qwen2-Audio checkpoints, and prompts for them. Both accept requests without the media."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from tests.support.checkpoints import BASE, VOCABULARY, checkpoint
from tests.support.process import Process

MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
MARKS += ["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"]
IDS = {mark: VOCABULARY + number for number, mark in enumerate(MARKS)}
TEXT = BASE | {"vocab_size": VOCABULARY + 64, "num_hidden_layers": 2}
PLACEHOLDERS = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
    "audio": "<|audio_bos|><|AUDIO|><|audio_eos|>",
}
ROW_BYTES = 4 * TEXT["hidden_size"]


def model(kind, seed=0):
    """The directory of the `vision` or the `audio` model, kept beside the other checkpoints."""
    llama = checkpoint("llama")
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = llama.with_name(f"{kind}-{seed}-{recipe}")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as parent, Process() as process:
            draft = Path(parent, "draft")
            process.execute(lambda child: _write(kind, seed, llama, draft))
            if not path.exists():
                os.rename(draft, path)
    return path


def adapter(path, seed):
    """Writes a LoRA adapter for the last layer of the `vision` model's encoder."""
    random, shapes = np.random.default_rng(seed), {"A": (8, 256), "B": (TEXT["hidden_size"], 8)}
    tensors = {
        f"base_model.model.visual.merger.mlp.2.lora_{half}.weight": random.normal(0, 0.3, shape).astype("f4")
        for half, shape in shapes.items()
    }
    save_file(tensors, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["merger.mlp.2"]}
    (path / "adapter_config.json").write_text(json.dumps(config))


def image(seed, rows=16):
    """Noise that encodes to this many rows, a multiple of 4."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4 * 28, rows // 4 * 28, 3), np.uint8)
    return Image.fromarray(pixels)


def video(seed):
    return np.random.default_rng(seed).integers(0, 256, (4, 56, 56, 3), np.uint8)


def sound(seed):
    """One second of a chord, which encodes to 25 rows."""
    pitches = np.random.default_rng(seed).uniform(100, 7000, (8, 1))
    return np.sin(2 * np.pi * pitches * np.arange(16000) / 16000).mean(0).astype(np.float32), 16000


def about(*media, modality="image", ids=None, before="w5", after="w6"):
    """A prompt about these items. One that is a dict of metadata stands for the items without their media."""
    without_media = isinstance(media[0], dict)
    places = " ".join([PLACEHOLDERS[modality]] * len(ids or media))
    data = {modality: media[0] if without_media else list(media)}
    named = {"multi_modal_uuids": {modality: ids}} if ids else {}
    return {"prompt": f"{before} {places} {after}", "multi_modal_data": data, **named}


def _write(kind, seed, llama, path):
    import torch
    import transformers as hf

    torch.manual_seed(seed)
    tokenizer = hf.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(MARKS, special_tokens=True)
    if kind == "vision":
        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
        config = hf.Qwen2VLConfig(
            text_config=TEXT | {"rope_parameters": rope},
            vision_config={"depth": 1, "embed_dim": 64, "num_heads": 2, "hidden_size": TEXT["hidden_size"]},
            vision_start_token_id=IDS["<|vision_start|>"],
            vision_end_token_id=IDS["<|vision_end|>"],
            image_token_id=IDS["<|image_pad|>"],
            video_token_id=IDS["<|video_pad|>"],
            tie_word_embeddings=False,
        )
        network = hf.Qwen2VLForConditionalGeneration(config)
        size = {"shortest_edge": 56 * 56, "longest_edge": 64 * 28 * 28}
        processor = hf.Qwen2VLProcessor(
            hf.Qwen2VLImageProcessor(size=size), tokenizer, hf.Qwen2VLVideoProcessor(size=size)
        )
    else:
        tower = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}
        config = hf.Qwen2AudioConfig(
            audio_config=tower | {"num_mel_bins": 16, "max_source_positions": 1500},
            text_config=TEXT | {"model_type": "qwen2"},
            audio_token_index=IDS["<|AUDIO|>"],
        )
        network = hf.Qwen2AudioForConditionalGeneration(config)
        extractor = hf.WhisperFeatureExtractor(feature_size=16, return_attention_mask=True)
        processor = hf.Qwen2AudioProcessor(extractor, tokenizer)
    for parameter in network.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, 0.1)  # Large enough for the media to decide the output.
    network.to(torch.bfloat16).save_pretrained(path)
    processor.save_pretrained(path)

"""The sizes of released models, as configs. Nothing is downloaded."""

import transformers as hf

_QWEN2_5_TOWER = 32, 1280, 3420
# The family; the decoder's layers, width, MLP, heads and KV heads; the vocabulary; whether the lm_head is tied; the
# tower's layers, width and MLP; and Qwen3.5's linear-attention heads for values.
SIZES = {
    "Qwen/Qwen2.5-VL-3B-Instruct": ("qwen2_5_vl", (36, 2048, 11_008, 16, 2), 151_936, True, _QWEN2_5_TOWER, 0),
    "Qwen/Qwen2.5-VL-7B-Instruct": ("qwen2_5_vl", (28, 3584, 18_944, 28, 4), 152_064, False, _QWEN2_5_TOWER, 0),
    "Qwen/Qwen3.5-4B": ("qwen3_5", (32, 2560, 9216, 16, 4), 248_320, True, (24, 1024, 4096), 32),
    "Qwen/Qwen3.5-9B": ("qwen3_5", (32, 4096, 12_288, 16, 4), 248_320, False, (27, 1152, 4304), 32),
    "Qwen/Qwen3.5-27B": ("qwen3_5", (64, 5120, 17_408, 24, 4), 248_320, False, (27, 1152, 4304), 48),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("idefics3", (30, 576, 1536, 9, 3), 49_280, False, (12, 768, 3072), 0),
    "HuggingFaceTB/SmolVLM-500M-Instruct": ("idefics3", (32, 960, 2560, 15, 5), 49_280, False, (12, 768, 3072), 0),
}


def published_config(name, narrower=1, shallower=1, text=(), **settings):
    """With its widths divided by `narrower` and its depths by `shallower`.

    The vocabulary is divided by both, which keeps the lm_head's share of the weights. Heads keep their size.
    """

    def wide(size):
        return max(1, size // narrower)

    def deep(layers):
        return max(1, layers // shallower)

    family, (layers, *widths), vocab, tied, (depth, tower_width, tower_mlp), value_heads = SIZES[name]
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    text = dict(text, **dict(zip(names, map(wide, widths), strict=True)))
    text |= {"vocab_size": deep(wide(vocab)), "num_hidden_layers": deep(layers)}
    vision = {"hidden_size": wide(tower_width), "intermediate_size": wide(tower_mlp)}
    if family == "idefics3":
        text |= {"model_type": "llama"}
        vision |= {"num_hidden_layers": deep(depth), "num_attention_heads": wide(12), "image_size": 512}
        settings |= {"scale_factor": 4, "pad_token_id": 2}
    else:
        vision |= {"depth": deep(depth), "num_heads": wide(16), "out_hidden_size": text["hidden_size"]}
    vision["patch_size"] = 14 if family == "qwen2_5_vl" else 16
    if family == "qwen2_5_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
        vision |= {"fullatt_block_indexes": list(range(deep(depth) - 1, -1, -8)), "window_size": 112}
    if family == "qwen3_5":
        layer_types = (["linear_attention"] * 3 + ["full_attention"]) * deep(layers // 4)
        rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
        text |= {"num_hidden_layers": len(layer_types), "layer_types": layer_types, "rope_parameters": rope}
        text |= {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        text |= {"linear_num_key_heads": wide(16), "linear_num_value_heads": wide(value_heads)}
    return hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, tie_word_embeddings=tied, **settings)

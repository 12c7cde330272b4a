"""A tiny model of any causal or image-text type that Transformers lists, made by shrinking its default config."""

import copy
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IMAGE_TEXT = dict(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
VOCABULARY, HIDDEN, HEADS, HEAD, LAYERS = 256, 64, 4, 16, 2
_LARGEST = 50_000_000

_SIZES = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"(\w+_)?(hidden_size|embed_dim|embedding_size)|d_model|n_embd|emb_dim|hidden_dim|embedding_dim": HIDDEN,
    r"projection_dim|word_embed_proj_dim|lru_width|(projector|vision)_(in|out)put_dim|output_dim": HIDDEN,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|d_inner|n_inner|dim_ff|mlp_dim": 128,
    r"(\w+_)?(attention|n|num)_heads|n_head|\w*num_(key_value|kv|key|value)_heads": HEADS,
    r"(?!qk_head_dim)\w*head_dim|d_kv|d_head|dim_head|kv_channels|rotary_dim|\w+_lora_rank": HEAD,
    r"\w*(num|routed)_(local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|n_groups|mamba_n_groups": 1,
    r"image_size": 64,
    r"patch_size": 16,
    r"state_size|ssm_state_size|mamba_d_state|(mamba_)?chunk_size|sliding_window": 8,
    r"num_kv_shared_layers|num_nextn_predict_layers|\w*dropout\w*|\w+_pdrop|\w*layerdrop|drop_path_rate": 0,
}
_DEPTH = re.compile(r"num_(hidden_)?layers|n_layers?|(num_)?(en|de)coder_layers|depth|num_blocks")
_TOKEN = re.compile(r"\w+_token_(id|index)|image_patch_id")
_UNSET = {"head_dim": HEAD, "num_key_value_heads": HEADS, "vocab_size": VOCABULARY}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_ROPE = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
_HYBRID = {"attention_hidden_size": 128, "attention_head_dim": 32}
_IMAGE_WORDS = {
    "vocabulary_map": {"<image>": 250, "<|extra_200|>": 251, "IMGIMGAZ": 252, "<|visual token 000000|>": 252}
}
_MOLMO = {"adapter_config.vision_feature_layer": [1, 0], "text_config.rope_scaling_layers": [0, 1]}
SETTINGS = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {
        "encoder_hash_byte_group_vocab": 64,
        "encoder_config.hidden_size_global": 64,
        "decoder_config.hidden_size_global": 64,
    },
    "blip-2": {"image_token_index": 250},
    "instructblip": {"image_token_index": 250},
    "instructblipvideo": {"video_token_index": 250},
    "chameleon": _IMAGE_WORDS,
    "cohere_compass_text": _ROPE,
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"], "text_config.num_experts_per_tok": 2},
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, "num_hidden_layers": 6}
    | {"layer_types": ["full_attention", "mlp"] * 3},
    "dots1": _EXPERTS,
    "emu3": _IMAGE_WORDS | {"vq_config.base_channels": 32},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "lm_head_multiplier": 0.5},
    "florence2": {"vision_config.depths": [1] * 4, "vision_config.embed_dim": [32] * 4},
    "gemma2": {"final_logit_softcapping": 1.0},
    "gemma3": {"mm_tokens_per_image": 1},
    "llama4": {
        "vision_config.projector_input_dim": 128,
        "vision_config.intermediate_size": 256,
        "vision_config.projector_output_dim": 128,
        "vision_config.vision_output_dim": 128,
    },
    "pix2struct": {"vision_config.patch_embed_hidden_size": 64},
    "vision-encoder-decoder": {"pad_token_id": 0, "decoder_start_token_id": 0},
    "gemma4_text": _GEMMA4 | {"final_logit_softcapping": 1.0},
    "gpt_oss": {"swiglu_limit": 0.5},
    "granite": {"logits_scaling": 4.0},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": [0] * 4},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus": {"vq_config.base_channels": 32},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_num_heads": 1},
    "kosmos-2": {"latent_query_num": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 32},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "qwen2_5_omni_thinker": {"vision_start_token_id": 240},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 240},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p7": {"text_config.sliding_window": 8},
    "udop": {"decoder_start_token_id": 0},
    "xlstm": {"qk_dim_factor": 1.0, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"layers_block_type": ["hybrid", "hybrid"], "mamba_dt_rank": 4},
    "zamba2": _HYBRID | {"n_mamba_heads": 8, "mamba_headdim": 16, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}
"""What shrinking does not get right, and settings whose defaults would hide a mistake. Keys may have dots."""


def _shrunk(values, tokens):
    values = {key: value for key, value in values.items() if key != "per_layer_config"}
    if not all(isinstance(key, str) for key in values):
        return values
    depths = {value for key, value in values.items() if _DEPTH.fullmatch(key) and type(value) is int}
    per_layer = [key for key, value in values.items() if isinstance(value, list) and len(value) in depths - {1, 2, 3}]
    kinds = list(zip(*(map(str, values[key]) for key in per_layer if "type" in key), strict=False))
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) >= LAYERS else list(range(LAYERS))
    for key, value in values.items():
        if isinstance(value, dict):
            values[key] = value if "2" in key or key == "rope_parameters" else _shrunk(value, tokens)
        elif _DEPTH.fullmatch(key) and type(value) is int:
            values[key] = len(kept)
        elif key in per_layer:
            values[key] = [value[index] for index in kept]
        elif _TOKEN.fullmatch(key) and value is not None:
            value = value[0] if isinstance(value, list) and key == "eos_token_id" else value
            if type(value) is int and value > 3:
                values[key] = tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
        elif type(value) in (int, float) and value > 0:
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
            values[key] = type(value)(size)
        elif value is None and key in _UNSET:
            values[key] = _UNSET[key]
    if "is_decoder" in values and not values.get("is_encoder_decoder"):
        values["is_decoder"] = True
    if "qk_rope_head_dim" in values:
        values.pop("qk_head_dim", None)
    if rope := values.get("rope_parameters"):
        values["rope_parameters"] = _shrunk_rope(rope, values)
    for path, value in SETTINGS.get(values.get("model_type"), {}).items():
        *parents, key = path.split(".")
        functools.reduce(dict.__getitem__, parents, values)[key] = copy.deepcopy(value)
    return values


def _shrunk_rope(rope, values):
    rope = {key: _shrunk_rope(value, values) if isinstance(value, dict) else value for key, value in rope.items()}
    if "partial_rotary_factor" in rope and rope["partial_rotary_factor"] < 1:
        rope["partial_rotary_factor"] = values["partial_rotary_factor"] = 0.5
    if "rope_theta" in rope and ("mrope_section" in rope or re.search(_MULTIMODAL, values.get("model_type", ""))):
        rope["mrope_section"] = [2, 1, 1] if rope.get("partial_rotary_factor", 1) < 1 else [3, 3, 2]
    return rope


_MULTIMODAL = r"(vl|omni|4v|ocr|qwen3_5|qwen4)\w*_text"


def config_of(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind.from_dict(_shrunk(copy.deepcopy(kind().to_dict()), {}))


def build(model_type, task):
    """In training mode, with every weight moved off its initial value. `task` is "causal" or "image-text"."""
    auto = transformers.AutoModelForCausalLM if task == "causal" else transformers.AutoModelForImageTextToText
    new = functools.partial(auto.from_config, dtype=torch.float32, attn_implementation="eager")
    with torch.device("meta"):
        size = sum(each.numel() for each in new(config_of(model_type)).parameters())
    if size > _LARGEST:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = new(config_of(model_type))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter += 0.05 * torch.randn_like(parameter)
    return model.train()


def _pixels(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def inputs_of(model):
    """Text with labels, and what else the model cannot do without."""
    tokens = torch.randint(4, 128, (2, 12), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(12) < 3, -100)}
    image, kind = {"pixel_values": _pixels(2, 3, 64, 64)}, model.config.model_type
    extras = {
        **dict.fromkeys(("blip", "blip-2", "pp_formulanet", "vision-encoder-decoder"), image),
        "idefics": {"pixel_values": _pixels(2, 1, 3, 64, 64), "image_attention_mask": torch.ones(2, 12, 1)},
        "instructblip": image | {"qformer_input_ids": tokens},
        "instructblipvideo": {"pixel_values": _pixels(2, 1, 3, 64, 64), "qformer_input_ids": tokens},
        "kosmos-2": image | {"image_embeds_position_mask": (torch.arange(12) < 2).expand(2, 12)},
        "molmo2": {"mm_token_type_ids": torch.zeros_like(tokens)},
        "udop": {"bbox": torch.zeros(2, 12, 4)},
    }
    if kind == "pix2struct":
        return {"flattened_patches": _pixels(2, 4, 66).abs(), "labels": inputs["labels"]}
    if kind == "vision-encoder-decoder":
        del inputs["input_ids"]
    return inputs | extras.get(kind, {})


def pictures(model):
    """Guesses at the arguments of `get_image_features`: whole images, tiles of them, and rows of patches."""
    vision = getattr(model.config, "vision_config", None)
    patch = getattr(vision, "patch_size", 14)
    yield {"pixel_values": _pixels(1, 3, 64, 64)}
    yield {"pixel_values": _pixels(1, 1, 3, 64, 64)}
    yield {"pixel_values": _pixels(1, 3, 64, 64), "image_sizes": torch.tensor([[64, 64]])}
    if type(patch) is int:
        grid, frames = torch.tensor([[1, 4, 4]]), getattr(vision, "temporal_patch_size", 1)
        yield {"pixel_values": _pixels(16, 3 * frames * patch**2), "image_grid_thw": grid}
        yield {"pixel_values": _pixels(16, 3, patch, patch), "image_grid_thw": grid}

"""Any transformers architecture, shrunk from its default configuration, with inputs for it."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

LENGTH, VOCABULARY, MOST_PARAMETERS = 16, 128, 60_000_000
CLASSES = {
    **modeling_auto.MODEL_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
# The first pattern that matches a field's name gives its size. Windows are shorter than LENGTH.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(.*_)?(key_value|kv)_heads?": 2,
    r"(.*_)?(heads|n_head)": 4,
    r"rotary_dim": 8,
    r"(qk|index)_head_dim": 32,
    r"index_kpool|num_frames": 2,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|.*_rank": 16,
    r".*(intermediate|ffn|_ff|inner|mlp_dim).*": 48,
    r"(.*_)?(hidden_(size|dim)|d_model|n_embd|embed_dim|embedding_(size|dim))|d?_?(dim|embed)": 64,
    r".*(experts_per_tok|moe_top_?k|moe_k).*": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
    r"(.*_)?sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 8,
    r"mamba_d_state|state_size|(mamba_)?chunk_size": 8,
}
DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"


# Fields whose default of None some models can't run with.
UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts|vocab_size"
WIDTHS = r".*(head|hidden_|dim|d_model|embd|embed|d_kv|channels).*"


def _shrunk(config, layers=2, same_heads=False, same_widths=False):
    fields, defaults = {}, config.to_dict()
    depths = {n for name, n in defaults.items() if re.fullmatch(DEPTH, name) and type(n) is int}
    extra_rope_keys = getattr(config, "ignore_keys_at_rope_validation", None) or ()
    sectioned = "mrope_section" in extra_rope_keys and not same_widths
    for name, value in defaults.items():
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        if same_widths and re.fullmatch(WIDTHS, name):
            size = None
        positive = type(value) is int and value > 0
        if isinstance(value, dict) and hasattr(getattr(config, name, None), "to_dict"):
            fields[name] = _shrunk(getattr(config, name), layers, same_heads, same_widths).to_dict()
        elif positive and re.fullmatch(DEPTH, name):
            fields[name] = min(value, layers)
        elif size is not None and (positive or (value is None and re.fullmatch(UNSET, name))):
            fields[name] = 4 if same_heads and size == 2 and "head" in name else size
        elif name == "attn_layer_indices":
            fields[name] = [1]
        elif positive and name == "image_size" and value > 512:
            fields[name] = 224
        elif positive and re.search("token_(id|index)$", name) and value >= VOCABULARY:
            fields[name] = value % 3 if re.match("pad|bos|eos|dec", name) else 100 + value % 28
        elif isinstance(value, list) and len(value) in depths and len(value) > layers:
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            fields[name] = (kinds[:1] * layers + kinds)[-layers:]
        elif name == "rope_parameters" and "rope_theta" in (value or ()) and sectioned:
            fields[name] = {**value, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    return type(config)(**fields)


def configurations(architecture):
    """Guesses at a tiny configuration, since no one rule suits every architecture."""
    default = model_class(architecture).config_class
    for guess in ((2, False), (4, True), (100, True), (1, False, True)):
        yield lambda guess=guess: _shrunk(default(), *guess)


def model_class(architecture):
    name = CLASSES[architecture]
    return getattr(transformers, name if isinstance(name, str) else name[0])


def build(architecture, config, implementation):
    """The weights don't depend on the implementation, and make attention far from uniform."""
    kind = model_class(architecture)

    def make():
        options = dict(attn_implementation=implementation, experts_implementation="eager")
        return kind._from_config(copy.deepcopy(config), dtype=torch.float32, **options)

    if implementation == "eager":
        with torch.device("meta"):
            if sum(p.numel() for p in make().parameters()) > MOST_PARAMETERS:
                raise MemoryError("still too large")
    torch.manual_seed(0)
    model = make().eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2 and parameter.is_floating_point():
            torch.nn.init.normal_(parameter, std=parameter.size(1) ** -0.5)
        elif "sink" in name:
            torch.nn.init.normal_(parameter)
    return model


def inputs_for(model, images, padding=None):
    torch.manual_seed(1)
    config, accepted = model.config, inspect.signature(model.forward).parameters
    inputs, length = {}, LENGTH
    if "input_ids" in accepted:
        inputs["input_ids"] = torch.randint(4, 90, (2, length))
    elif "input_values" in accepted:
        length = 6400
        inputs["input_values"] = torch.randn(2, length)
    elif "input_features" in accepted and hasattr(config, "max_source_positions"):
        length = 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(2, config.num_mel_bins, length)
    elif "input_features" in accepted:
        length = 64
        inputs["input_features"] = torch.randn(2, length, getattr(config, "num_mel_bins", 80))
    elif "grid_thw" in accepted:  # two images, packed as patches
        patch = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
        return {next(iter(accepted)): torch.randn(24, patch), "grid_thw": grid}
    pixels = next(
        (name for name in ("pixel_values", "pixel_values_videos") if name in accepted), None
    )
    if pixels and images:
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        size = size if isinstance(size, list | tuple) else (size, size)
        is_video = pixels != "pixel_values" or hasattr(vision, "num_frames")
        frames = [getattr(vision, "num_frames", 2)] * is_video
        inputs[pixels] = torch.randn(2, *frames, getattr(config, "num_channels", 3), *size)
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = torch.randint(4, 90, (2, 9))
    if "attention_mask" in accepted and set(inputs) != {pixels}:
        mask = inputs["attention_mask"] = torch.ones(2, length, dtype=torch.long)
        if padding:
            mask[0, slice(length // 3) if padding == "left" else slice(-length // 3, None)] = 0
    return inputs

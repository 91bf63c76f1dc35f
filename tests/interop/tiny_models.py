"""Tiny random models of any Transformers family, and their comparison with "eager"."""

import copy
import re
from pathlib import Path

import torch
import transformers

LENGTH = 20
_MOST_PARAMETERS = 25_000_000
_MOST_PARAMETERS_OF = {"swin": 30_000_000, "esmc": 60_000_000}
PLACEHOLDERS = {"image": 126, "video": 125, "audio": 124}
"""The token that stands in a text for each kind of input."""
_LAYERS = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
_SIZES = {
    _LAYERS: 2,
    r"(encoder_|decoder_)?hidden_(size|dim)|d_model|n_embd|(embed|embedding)_(dim|size)|dim": 64,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|n_inner|mlp_dim": 32,
    r"(num|n)_(attention_)?heads?|\w*coder_(num_)?attention_heads|(swa_)?num_attention_heads": 4,
    r"\w*num_(key_value|kv)_heads": 2,
    r"(swa_|global_|v_)?head_dim|d_kv|(q|kv)_lora_rank": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_top_?k|moe_k": 2,
    r"n_shared_experts|n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|local_attention|attention_chunk_size": 6,
    r"\w*vocab_size\w*": 128,
    r"mamba_(chunk_size|d_state)|ssm_state_size|chunk_size": 16,
    r"linear_num_(key|value)_heads": 2,
    r"image_size": 64,
    r"mm_tokens_per_image": 4,
    r"max_source_positions": 32,
    r"(out|text|output)_hidden_size|projection_dim|output_dim": 64,
}
_OFTEN_UNSET = (
    *("head_dim", "num_key_value_heads", "vocab_size"),
    *("num_experts_per_tok", "n_routed_experts", "n_shared_experts"),
)
SMALL_SIZES = (
    _SIZES,
    _SIZES | {"image_size": 224},
    {names: size for names, size in _SIZES.items() if names != _LAYERS},
)
"""Some configurations hold only with larger images, and others only with all their layers."""
FULL_WIDTHS = {
    names: size for names, size in _SIZES.items() if re.search("layers|vocab|ffn|expert", names)
}


def families(pattern):
    """Those whose modelling code has a match."""
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    names = {path.parent.name for path in files if re.search(pattern, path.read_text())}
    return sorted(names - {"auto"})


def _is_per_layer(value, settings):
    return isinstance(value, list) and value and len(value) == settings.get("num_hidden_layers")


def _shrunk(settings, sizes):
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = _shrunk(value, sizes)
        elif type(value) is int and str(name).endswith(("token_id", "token_index")):
            value = value if value < 4 else 127
        elif type(value) is int or (value is None and name in _OFTEN_UNSET):
            limits = [size for names, size in sizes.items() if re.fullmatch(names, str(name))]
            value = min(limits if value is None else [value, *limits], default=None)
        elif _LAYERS in sizes and _is_per_layer(value, settings):
            other = next((each for each in value if each != value[0]), value[0])
            value = [value[0], other]  # two kinds of layer, if there are two
        if re.fullmatch(r"(image|video|audio)_token_(id|index)", str(name)):
            value = PLACEHOLDERS[name.split("_")[0]]
        small[name] = value
    if settings.get("kv_lora_rank"):  # latent attention has no groups
        small["num_key_value_heads"] = small.get("num_attention_heads")
        small.pop("head_dim", None)
        small.pop("qk_head_dim", None)
    if "backbone_feature_sizes" in small and sizes is _SIZES:
        small["backbone_feature_sizes"] = [[16, 16], [8, 8], [4, 4]]
    if "image_grid_pinpoints" in small and "image_size" in sizes:
        small["image_grid_pinpoints"] = [[sizes["image_size"]] * 2]
    return small


def tiny(model_class, sizes=_SIZES, **changes):
    """The model under "eager", with weights large enough for attention to matter."""
    settings = _shrunk(model_class.config_class().to_dict(), sizes) | changes
    config = model_class.config_class.from_dict(settings)
    with torch.device("meta"):
        size = _built(model_class, config, "eager").num_parameters()
    if size > _MOST_PARAMETERS_OF.get(config.model_type, _MOST_PARAMETERS):
        raise MemoryError(f"{size} parameters")
    model = _built(model_class, config, "eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def _built(model_class, config, implementation):
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    model = model_class._from_config(config, **options).eval()
    for module in model.modules():
        if len(getattr(module, "mrope_section", None) or ()) == 3 and hasattr(module, "inv_freq"):
            third, rest = divmod(len(module.inv_freq), 3)  # its default suits a full-sized head
            module.mrope_section = [third, third, third + rest]
    return model


def with_attention(model, implementation):
    twin = _built(type(model), model.config, implementation)
    twin.load_state_dict(model.state_dict())
    return twin


def with_prim(model):
    return with_attention(model, "prim")


def padding(length=LENGTH):
    """One row is padded on the left, and one on the right."""
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, :3] = mask[1, -4:] = 0
    return mask


def tokens(rows=2, length=LENGTH):
    return torch.randint(4, 20, (rows, length), generator=torch.Generator().manual_seed(1))


def results(model, inputs):
    """The outputs, without their padding, and each parameter's gradient."""
    torch.manual_seed(2)
    outputs = model(**inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    outputs = outputs.values() if isinstance(outputs, dict) else outputs
    outputs = [each for each in outputs if getattr(each, "requires_grad", False)]
    mask = inputs.get("attention_mask")
    if mask is not None:
        # A later output may be pooled from the left padding.
        outputs = outputs if mask[:, 0].all() else outputs[:1]
        outputs = [each[mask.bool()] if each.shape[:2] == mask.shape else each for each in outputs]
    model.zero_grad()
    torch.manual_seed(3)  # again, since a model may draw numbers in its first call only
    torch.autograd.backward(outputs, [torch.randn(each.shape) for each in outputs])
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    found = {f"output {index}": each.detach() for index, each in enumerate(outputs) if each.numel()}
    return found | {"gradients": torch.cat(gradients)}


def difference(found, expected):
    """The largest, relative to the largest expected value. NaN counts as infinite."""
    errors = [
        (found[name] - each).abs().max() / each.abs().max().clamp(min=1e-30)
        for name, each in expected.items()
    ]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()

"""Tiny random models of any Transformers family, and their comparison with "eager"."""

import copy
import importlib
import inspect
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

LENGTH = 20
_MOST_PARAMETERS = 60_000_000
_MOST_CLASSES = 4
_READ_THEIR_PADDING = "clip", "clipseg", "metaclip_2", "xclip", "videoprism_text_model"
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
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|local_attention|attention_chunk_size": 6,
    r"\w*vocab_size\w*": 128,
    r"mamba_(chunk_size|d_state)|ssm_state_size|chunk_size": 16,
    r"linear_num_(key|value)_heads": 2,
    r"image_size": 224,
}
_OFTEN_UNSET = "head_dim", "num_key_value_heads", "num_experts_per_tok", "vocab_size"
_SIZES_TO_TRY = (
    _SIZES,
    {names: size for names, size in _SIZES.items() if names != _LAYERS},
    {names: size for names, size in _SIZES.items() if re.search("layers|vocab|ffn|expert", names)},
)
"""Some configurations hold only with all their layers, and others only with their widths."""


class Case(NamedTuple):
    """A model under "eager", its inputs, and what `results` gives for each of them."""

    model: torch.nn.Module
    batches: list[dict]
    expected: list[dict]


def families(pattern):
    """Those whose modelling code has a match."""
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    return sorted({path.parent.name for path in files if re.search(pattern, path.read_text())})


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
        small[name] = value
    if settings.get("kv_lora_rank"):  # latent attention has no groups
        small["num_key_value_heads"] = small.get("num_attention_heads")
        small.pop("head_dim", None)
        small.pop("qk_head_dim", None)
    if "mrope_section" in small and sizes is _SIZES:
        small["mrope_section"] = [2, 3, 3]
    return small


def tiny(model_class, sizes=_SIZES, **changes):
    """The model under "eager", with weights large enough for attention to matter."""
    settings = _shrunk(model_class.config_class().to_dict(), sizes) | changes
    config = model_class.config_class.from_dict(settings)
    with torch.device("meta"):
        size = _built(model_class, config, "eager").num_parameters()
    if size > _MOST_PARAMETERS:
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
    return model_class._from_config(config, **options).eval()


def with_prim(model):
    twin = _built(type(model), model.config, "prim")
    twin.load_state_dict(model.state_dict())
    return twin


def padding(length=LENGTH):
    """One row is padded on the left, and one on the right."""
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, :3] = mask[1, -4:] = 0
    return mask


def tokens(rows=2, length=LENGTH):
    return torch.randint(4, 20, (rows, length), generator=torch.Generator().manual_seed(1))


def _batches(model):
    """Without padding, and then with it if the model takes any."""
    takes = inspect.signature(model.forward).parameters
    config = model.config
    inputs = {}
    if model.main_input_name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 32)
        bins = getattr(config, "num_mel_bins", None) or config.feature_projection_input_dim
        shape = (bins, frames) if hasattr(config, "max_source_positions") else (frames, bins)
        inputs["input_features"] = torch.randn(2, *shape)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(2, 4000)
    elif "input_ids" in takes:
        inputs["input_ids"] = tokens()
    is_contrastive = "return_loss" in takes
    if "pixel_values" in takes and (not inputs or is_contrastive):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        sides = (size, size) if isinstance(size, int) else size
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        inputs["pixel_values"] = torch.randn(2, *frames, getattr(vision, "num_channels", 3), *sides)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens(length=LENGTH - 2)
    if "attention_mask" in takes and "input_ids" in inputs:
        mask = padding()
        if config.model_type in _READ_THEIR_PADDING:
            # Their results include left padding, which sees no key. Eager lets it see them all.
            mask[0] = 1
        return [inputs, inputs | {"attention_mask": mask}]
    if "attention_mask" in takes and "input_values" in inputs:
        return [inputs, inputs | {"attention_mask": (torch.arange(4000) < 3000).expand(2, -1)}]
    return [inputs]


def results(model, inputs):
    """The first output, without its padding, and each parameter's gradient."""
    torch.manual_seed(2)
    outputs = model(**inputs)
    outputs = outputs.values() if isinstance(outputs, dict) else outputs
    output = next(each for each in outputs if getattr(each, "requires_grad", False))
    mask = inputs.get("attention_mask")
    if mask is not None and mask.shape == output.shape[:2]:
        output = output[mask.bool()]
    model.zero_grad()
    output.backward(torch.randn(output.shape))
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return {"output": output.detach(), "gradients": torch.cat(gradients)}


def difference(found, expected):
    """The largest, relative to the largest expected value. NaN counts as infinite."""
    errors = [
        (found[name] - each).abs().max() / each.abs().max() for name, each in expected.items()
    ]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def _model_classes(family):
    """Its base models, and then those with a head."""
    package = importlib.import_module(f"transformers.models.{family}")
    names = [name for name in dir(package) if re.search(r"(?<!PreTrained)Model$", name)]
    names.sort(key=len)
    names += [name for name in dir(package) if re.search("For(CausalLM|Conditional|CTC)", name)]
    return [getattr(package, name) for name in names[:_MOST_CLASSES]]


def case_of(family):
    """The first of the family's models that runs under "eager", or None."""
    for sizes, model_class in itertools.product(_SIZES_TO_TRY, _model_classes(family)):
        try:
            model = tiny(model_class, sizes)
            batches = _batches(model)
            expected = [results(model, inputs) for inputs in batches]
        except Exception:  # one recipe cannot suit every family
            continue
        if all(each.isfinite().all() for result in expected for each in result.values()):
            return Case(model, batches, expected)
    return None


def difference_from_eager(case):
    model = with_prim(case.model)
    pairs = zip(case.batches, case.expected, strict=True)
    return max(difference(results(model, inputs), expected) for inputs, expected in pairs)

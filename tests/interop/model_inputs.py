"""Inputs of every kind for a tiny Transformers model.

Families disagree on the shapes of images and sound. So each kind has several candidates, and the
first on which the model runs under "eager" is taken.
"""

import contextlib
import inspect
import itertools
import re

import torch
from tiny_models import LENGTH, PLACEHOLDERS, padding, tokens

_READ_THEIR_PADDING = "aimv2", "clip", "clipseg", "metaclip_2", "xclip", "videoprism_text_model"
_MOST_PLACEHOLDERS = 1500
KINDS = {
    "text": ("input_ids",),
    "image": ("pixel_values", "flattened_patches"),
    "video": ("pixel_values_videos",),
    "audio": ("input_features", "input_values"),
    "series": ("past_values",),
    "states": ("inputs_embeds", "hidden_states"),
}
"""The arguments of `forward` by which a model takes each kind."""


def _setting(config, part, *names, default=None):
    """The first of these settings in the config of that part, or else in the model's own."""
    parts = [value for name, value in vars(config).items() if re.match(part, name) and value]
    for each, name in itertools.product([*parts, config], names):
        if value := getattr(each, name, None):
            return value
    return default


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _pictures(config, name, grid_name):
    def setting(*names, default):
        return _setting(config, r"(vision|visual|video)\w*_config", *names, default=default)

    sides = _pair(setting("image_size", default=64))
    channels = setting("num_channels", "in_channels", default=3)
    area = torch.Size(_pair(setting("patch_size", default=16))).numel()
    grids = {grid_name: torch.tensor([[1, 4, 4]] * 2), "grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    sizes = {"image_sizes": torch.tensor([sides] * 2)}
    frames = setting("num_frames", "frames_per_clip", default=2)
    for leading in [(2,), (2, 1), (2, frames), (2, 2)]:
        pixels = {name: torch.randn(*leading, channels, *sides)}
        yield pixels
        yield pixels | sizes
    tiles = torch.ones(2, 1, setting("max_num_tiles", default=1), dtype=torch.long)
    yield {
        name: torch.randn(*tiles.shape, channels, *sides),
        "aspect_ratio_ids": tiles[..., 0],
        "aspect_ratio_mask": tiles,
    }
    for depth in (setting("temporal_patch_size", default=1), 1):  # images as lists of patches
        patches = torch.randn(32, depth * channels * area)
        yield {name: patches, "hidden_states": patches} | grids
    yield {name: torch.randn(32, channels, *_pair(setting("patch_size", default=16)))} | grids
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
    yield {
        name: torch.randn(2, 36, channels * area),
        "spatial_shapes": torch.tensor([[6, 6]] * 2),
        "pixel_attention_mask": torch.ones(2, 36, dtype=torch.long),
        "pixel_position_ids": places,
        "image_position_ids": places,
        "video_position_ids": places,
    }
    width = setting("patch_embed_hidden_size", default=64)
    yield {"flattened_patches": torch.cat([places, torch.randn(2, 36, width)], -1)}


def _sounds(config):
    def setting(*names, default):
        return _setting(config, r"(audio|encoder|speech)\w*_config", *names, default=default)

    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim"
    bins = setting(*names, "input_feat_size", "feature_size", default=80)
    frames = 2 * setting("max_source_positions", default=32)
    mask = torch.ones(2, frames, dtype=torch.long)
    masks = dict.fromkeys(("feature_attention_mask", "input_features_mask"), mask)
    for shape in [(bins, frames), (frames, bins)]:
        yield {"input_features": torch.randn(2, *shape)}
        yield {"input_features": torch.randn(2, *shape)} | masks
    for shape in [(4000,), (1, 4000), (setting("max_length", default=64), bins)]:
        yield {"input_values": torch.randn(2, *shape)}


def _series(config):
    length = getattr(config, "context_length", None) or 64
    for shape in [(length, getattr(config, "num_input_channels", 1)), (length,)]:
        yield {"past_values": torch.randn(2, *shape)}


def _candidates(config, kind):
    match kind:
        case "text":
            return [{"input_ids": tokens()}]
        case "image":
            return _pictures(config, "pixel_values", "image_grid_thw")
        case "video":
            return _pictures(config, "pixel_values_videos", "video_grid_thw")
        case "audio":
            return _sounds(config)
        case "series":
            return _series(config)
    states = torch.randn(2, LENGTH, getattr(config, "hidden_size", 64))
    return [{"inputs_embeds": states, "hidden_states": states}]


def _arguments(model):
    return inspect.signature(model.forward).parameters


def _taken(model, inputs):
    return {name: value for name, value in inputs.items() if name in _arguments(model)}


def _failure(model, inputs):
    """The message of the error that these inputs raise, or None."""
    try:
        with torch.no_grad():
            model(**inputs)
    except Exception as error:  # a candidate of the wrong shape can fail in any way
        return str(error)
    return None


def _text_around(kind, count):
    ids = tokens(length=LENGTH + count)
    ids[:, 4 : 4 + count] = PLACEHOLDERS.get(kind, 4)
    types = (ids == PLACEHOLDERS["image"]) + 2 * (ids == PLACEHOLDERS["video"])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": types}


def _placeholder_counts(model, message):
    """A model's complaint has the number of features, or of their elements, for both rows."""
    width = getattr(model.config.get_text_config(), "hidden_size", 1)
    numbers = map(int, re.findall(r"\d+", message) if re.search("token|placeh", message) else [])
    counts = {number // divisor for number in numbers for divisor in (1, 2, 2 * width)}
    return sorted(count for count in counts if 1 < count <= _MOST_PLACEHOLDERS)


def _working(model, kind, beside_text):
    """The first candidate of this kind on which the model runs, or None."""
    decoder = {"decoder_input_ids": tokens(length=LENGTH - 2)}
    tried = set()
    for candidate in _candidates(model.config, kind):
        given = _taken(model, candidate)
        shapes = str({name: value.shape for name, value in given.items()})
        if not given or shapes in tried:
            continue
        tried.add(shapes)
        inputs = _taken(model, given | decoder | (_text_around(kind, 1) if beside_text else {}))
        message = _failure(model, inputs)
        if message is None:
            return inputs
        for count in _placeholder_counts(model, message) if beside_text else []:
            inputs = _taken(model, inputs | _text_around(kind, count))
            if _failure(model, inputs) is None:
                return inputs
    return None


def _padded(model, inputs):
    """The same inputs with padding, or None if the model takes none."""
    if "attention_mask" not in _arguments(model):
        return None
    if "input_ids" in inputs:
        mask = padding(inputs["input_ids"].shape[1])
        if model.config.model_type in _READ_THEIR_PADDING:
            # Their results include left padding, which sees no key. Eager lets it see them all.
            mask[0] = 1
    else:
        length = next(iter(inputs.values())).shape[1]
        mask = (torch.arange(length) < 0.75 * length).long().expand(2, -1)
    inputs = inputs | {"attention_mask": mask}
    return inputs if _failure(model, inputs) is None else None


def kinds_taken(model):
    kinds = [kind for kind, names in KINDS.items() if _arguments(model).keys() & names]
    return [kind for kind in kinds if kind != "states"] or kinds


def batches(model):
    """For each kind of input on which the model runs: a batch, and then a padded one if it can."""
    torch.manual_seed(3)
    kinds = kinds_taken(model)
    found = {}
    for kind in kinds:
        inputs = None
        if kind != "text" and "text" in kinds:
            with contextlib.suppress(ValueError):  # it has several configs for text
                inputs = _working(model, kind, beside_text=True)
        if inputs := inputs or _working(model, kind, beside_text=False):
            found[kind] = [inputs, *filter(None, [_padded(model, inputs)])]
    return found

"""What a model's config says is done to the logits between the head and the loss."""

from typing import Any, NamedTuple

_SOFTCAPS = "final_logit_softcapping", "logits_soft_cap"
_FACTORS = "logit_scale", "lm_head_multiplier"
# `logits_scaling` usually divides the logits. HyperCLOVAX multiplies them by it, and MiniCPM3 has
# applied it before the head.
_POWER_OF_LOGITS_SCALING = {"hyperclovax": 1, "minicpm3": 0}


class LogitTransform(NamedTuple):
    """softcap * tanh(logits / softcap) / temperature, as prim's losses take it."""

    softcap: float | None
    temperature: float


def logit_transform(model: Any) -> LogitTransform:
    """A guess from the names in the config, which `fuse_loss` tests on the model itself."""
    config = model.config.get_text_config()
    power = _POWER_OF_LOGITS_SCALING.get(config.model_type, -1)
    scaling = _first_set(config, ("logits_scaling",)) or 1.0
    factor = _first_set(config, _FACTORS) or 1.0
    return LogitTransform(_first_set(config, _SOFTCAPS), scaling**-power / factor)


def _first_set(config: Any, names: tuple[str, ...]) -> float | None:
    for name in names:
        if value := getattr(config, name, None):
            return value
    return None

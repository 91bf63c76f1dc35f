"""What surrounds a logits processor in `generate`.

Transformers hands a processor only the tokens and the scores. Whether drawing or filtering there is
right depends on the rest of the call, so this reads it from the frames of the callers.
"""

import inspect
from typing import Any, NamedTuple

from transformers import GenerationConfig, LogitsProcessorList

_RUNS_A_LIST = LogitsProcessorList.__call__.__code__
# Every decoding method has these arguments, a `custom_generate` too.
_OF_A_DECODING_METHOD = {"logits_processor", "generation_config"}
_DEFAULT_TOP_K = 50


class GenerateCall(NamedTuple):
    later: list[Any]
    """The processors that get the scores after this one."""
    config: GenerationConfig | None = None
    """The model's generation config with the call's arguments. None outside `generate`."""
    has_fallback_top_k: bool = False
    """Whether the config's `top_k` is only Transformers' default, which nobody asked for."""

    def setting(self, name: str) -> Any:
        """What the call or the model sets, or None."""
        if name == "top_k" and self.has_fallback_top_k:
            return None
        return getattr(self.config, name, None)

    def fewest_tokens(self) -> int:
        """How many a filter must keep. A beam needs one that does not end it."""
        if (self.setting("num_beams") or 1) == 1:
            return 1
        ends = self.setting("eos_token_id")
        return 1 + (len(ends) if isinstance(ends, list | tuple) else 1)


def enclosing_call() -> GenerateCall:
    """The call in which the running processor stands, perhaps in a nested list or a wrapper."""
    later: list[Any] = []
    is_in_a_list = False
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code is _RUNS_A_LIST:
            is_in_a_list = True
            processors, running = frame.f_locals["self"], frame.f_locals["processor"]
            later += processors[processors.index(running) + 1 :]
        elif is_in_a_list and _OF_A_DECODING_METHOD.issubset(code.co_varnames + code.co_cellvars):
            config = frame.f_locals.get("generation_config")
            if isinstance(config, GenerationConfig):
                is_fallback = config.top_k == _DEFAULT_TOP_K and not _top_k_was_given(frame)
                return GenerateCall(later, config, is_fallback)
    return GenerateCall(later)


def _top_k_was_given(decoding_method: Any) -> bool:
    """The merged config no longer says. The decorator of `generate` has the arguments as given."""
    generate = decoding_method.f_back
    decorator = generate and generate.f_back
    if decorator is None:
        return False
    given = decorator.f_locals.get("kwargs", {})
    model_config = getattr(generate.f_locals.get("self"), "generation_config", None)
    configs = given.get("generation_config"), model_config
    return "top_k" in given or any(getattr(each, "top_k", None) for each in configs)

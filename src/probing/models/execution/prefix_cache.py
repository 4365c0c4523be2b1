"""The model's own cached state after a prefix that all prompts share, for models that cannot run a prefix tree."""

import copy
from collections.abc import Sequence

import torch
from transformers import Cache

from probing.models.wrapper import ModelWrapper

_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")


def find_cache(wrapper: ModelWrapper, output: object) -> tuple[str, Cache]:
    """Return the name of the model's cache parameter and the cache in its `output`, or raise ValueError."""
    parameters = [name for name in _CACHE_PARAMETERS if name in wrapper.forward_parameters]
    caches = [value for value in vars(output).values() if isinstance(value, Cache)]
    if not parameters or not caches:
        raise ValueError(f"{type(wrapper.backbone).__name__} has no cache.")
    return parameters[0], caches[0]


class PrefixCache:
    """Keys and values, or recurrent and convolution states, of every layer after `token_ids`."""

    def __init__(self, wrapper: ModelWrapper, token_ids: Sequence[int]) -> None:
        """Run the prefix. Raise ValueError if the model does not accept or return a `transformers` cache."""
        self.length, self._device = len(token_ids), wrapper.device
        output = wrapper.backbone(input_ids=torch.tensor([list(token_ids)], device=self._device), use_cache=True)
        self._parameter, self._cache = find_cache(wrapper, output)

    def expand_inputs(self, batch_size: int) -> dict[str, object]:
        """Return the keyword arguments with which a batch continues from the prefix. They are valid for one pass."""
        cache = copy.deepcopy(self._cache)
        cache.reorder_cache(torch.zeros(batch_size, dtype=torch.long, device=self._device))
        return {self._parameter: cache, "use_cache": True}

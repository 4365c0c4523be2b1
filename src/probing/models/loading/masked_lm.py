"""Loading an encoder with its masked-LM head, which extraction omits."""

from typing import Any

import torch
import transformers

from probing.models.loading.loader import ModelLoader
from probing.models.wrapper import ModelWrapper
from probing.runtime.errors import ProbingError


class MaskedLMLoader(ModelLoader):
    """A loader for the checkpoint of `encoder_loader` as an `AutoModelForMaskedLM`."""

    def __init__(self, encoder_loader: ModelLoader) -> None:
        vars(self).update(vars(encoder_loader))
        vars(self).pop("meta_model", None)

    @property
    def auto_class(self) -> Any:
        return transformers.AutoModelForMaskedLM

    @property
    def weights_key(self) -> list[str | None]:
        return [*super().weights_key, "masked_lm"]

    def _load_weights(self, device: torch.device, site: str) -> tuple[ModelWrapper, set[str]]:
        wrapper, missing_keys = super()._load_weights(device, site)
        if head_keys := [key for key in missing_keys if not key.startswith(f"{wrapper.model.base_model_prefix}.")]:
            raise ProbingError(
                f"erasure=true requires a masked-LM head, but model.name={self.name} lacks the weight "
                f"{min(head_keys)}. Use a checkpoint that was saved with its head, or set erasure=false."
            )
        return wrapper, missing_keys


def get_loader_with_lm_head(loader: ModelLoader) -> ModelLoader:
    """Return a loader of the same model with its causal or masked LM head, without loading any weights.

    Raises:
        ProbingError: If the model's class has no such head.
    """
    if loader.is_encoder and not loader.config.is_encoder_decoder and not loader.preloaded_model:
        loader = MaskedLMLoader(loader)
    model = loader.preloaded_model.model if loader.preloaded_model else loader.meta_model
    if loader.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ProbingError(
            f"erasure=true measures the loss of a causal or masked language model, but {type(model).__name__} is "
            "neither. Use AutoModelForCausalLM or AutoModelForMaskedLM, or set erasure=false."
        )
    return loader

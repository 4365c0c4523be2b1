"""Activations that the caller computed, which replace the extractor in the pipeline."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from probing.config.schema import Config, is_token_pooled
from probing.data.examples import LabelledExamples
from probing.data.preparation import PreparedData
from probing.extraction.storage.activations import Activations
from probing.extraction.storage.in_memory import InMemoryStore
from probing.models.model_info import ModelInfo
from probing.pipeline.extraction import ModelOutputs
from probing.runtime.errors import ProbingError
from probing.tokenization.spec import ExtractionSpec


@dataclass(frozen=True)
class PrecomputedActivations:
    """The input of `fit_probes`. It implements `ModelKeySource` by comparing activations instead of tokens."""

    tensor: Tensor  # [layers, source rows, features]
    layers: list[int]  # The model's layer index for each element of the first axis.
    activation_ids: np.ndarray  # [source rows]: equal for rows whose activations are equal at every layer.
    activation_hashes: np.ndarray  # [source rows]: unlike the IDs, comparable with the rows of another dataset.
    model_info: ModelInfo
    device: torch.device  # The device on which the probes are fitted.

    def compute_prompt_keys(self, examples: LabelledExamples) -> list[int] | None:
        """Return the activation IDs, because equal activations indicate equal prompts.

        That does not hold for spans, since many sentences start with the same word. Rows without texts need no keys,
        because `build_examples` has already grouped them by activation ID.
        """
        if examples.texts is None or examples.spans is not None:
            return None
        return self.activation_ids[examples.source_indices].tolist()

    def compute_activation_keys(self, examples: LabelledExamples) -> list[int] | None:
        """Return the activation hashes, or None for word-level rows, as an `ActivationExtractor` does."""
        return None if examples.by_word else self.activation_hashes[examples.source_indices].tolist()

    def with_template(self, template: str) -> Self:
        """Return `self`, because precomputed activations do not depend on a template."""
        return self

    def select_outputs(self, data: PreparedData, config: Config) -> ModelOutputs:
        """Return the activations of `data.rows` as the result of the extraction stage."""
        if is_token_pooled(config.position):
            raise ProbingError(
                f"position={config.position} requires each row's tokens, but fit_probes takes one activation per row. "
                "Use probing.probe."
            )
        store = InMemoryStore(self.layers, self.tensor.shape[1], self.tensor)
        return ModelOutputs(
            model_info=self.model_info,
            spec=ExtractionSpec.from_config(config, data.rows, strip=False),
            device=self.device,
            activations=Activations(store, torch.tensor(data.rows.source_indices)),
        )

"""Detection of stored directions that a decoder's first token dominates, because mean pooling included it."""

# Only an older run with mean pooling needs the model mappings.
__lazy_modules__ = ["transformers.models.auto.modeling_auto"]

import json

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from probing.models.model_info import ModelInfo
from probing.runs.record import Run
from probing.tokenization.positions import can_pool_first_token


def describe_invalid_directions(run: Run) -> str | None:
    """Return a message that asks for retraining if the directions of `run` may include the attention sink."""
    if not (run.spec.pools_attention_sink and run.model.fingerprint and can_pool_first_token(run.spec)):
        return None
    if _is_encoder(run.model):
        return None
    return (
        f"This run is from release 0.2.0 or earlier, in which position={run.spec.position} could include the "
        "decoder's first token, whose large activation dominates the directions. Train the probes again to use their "
        "directions. Predictions are not affected."
    )


def _is_encoder(model: ModelInfo) -> bool:
    config = model.fingerprint_parts.config if model.fingerprint_parts else {}
    model_type = json.loads(config["model_type"]) if "model_type" in config else model.family
    has_encoder = model_type in {*MODEL_FOR_MASKED_LM_MAPPING_NAMES, *MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    return has_encoder and config.get("is_decoder") != "true"

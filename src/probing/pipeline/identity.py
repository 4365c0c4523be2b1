"""The run identity, a hash that is equal for two runs exactly when they must produce the same numbers.

This module does not import Lightning, so that a finished run can be recognized without that import.
"""

from collections.abc import Sequence
from uuid import uuid4

from probing.config.schema import Config
from probing.config.settings import get_non_default_settings, get_settings
from probing.data.examples import LabelledExamples
from probing.data.preparation import ValidatedData
from probing.models.loading.loader import ModelLoader
from probing.models.weight_hash import get_weights_info
from probing.runtime.files import hash_json
from probing.tokenization.positions import can_pool_first_token
from probing.tokenization.spec import ExtractionSpec


def compute_run_identity(config: Config, data: ValidatedData, model_key: Sequence[str | None]) -> str:
    """Hash the settings, the contents of all datasets, the selected rows and `model_key`.

    Settings with default values are omitted, so that a release that adds a setting still recognizes finished runs.
    """
    content_hashes = [data.rows.content_hash, *(source.rows.content_hash for source in data.transfer_sources)]
    content_hashes += [
        hash_json([column.categories, list(map(repr, column.values.tolist()))]) for column in data.rows.metadata
    ]
    settings = get_non_default_settings(get_settings(config))
    return hash_json([settings, content_hashes, data.rows.source_indices.tolist(), model_key])


def compute_model_key(loader: ModelLoader, spec: ExtractionSpec) -> list[str | None]:
    """Return the values that identify the model in the run identity, without loading weights."""
    # Formats 1 and 2 included a decoder's first token in a mean, so such a stored run has different numbers.
    pooling_key = ["mean excludes first token"] if not loader.is_encoder and can_pool_first_token(spec) else []
    generation_key = [f"eos {loader.eos_token_ids}"] if spec.generation else []
    wrapper = loader.preloaded_model
    if wrapper:
        model_info = loader.build_model_info(get_weights_info(wrapper), spec)
        # The effect of the caller's hooks cannot be hashed, so a run with hooks gets a unique identity.
        hook_key = uuid4().hex if model_info.has_hooks else None
        return [model_info.fingerprint, model_info.precision, hook_key, *pooling_key, *generation_key]
    return [*loader.weights_key, loader.tokenizer_hash, loader.hash_chat_template(spec), *pooling_key, *generation_key]


def build_extraction_spec(rows: LabelledExamples, config: Config) -> ExtractionSpec:
    """Return the extraction spec of a run on `rows`, which both the model key and the extractor use."""
    return ExtractionSpec.from_config(config, rows, rows.is_stripped)

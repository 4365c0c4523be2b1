"""The extraction stage: activations of the run's rows and transfer sets, and the model's zero-shot logits."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from probing.analysis.baselines import ZeroShotLogits
from probing.analysis.text_baselines import VisibleTexts
from probing.config.schema import Config
from probing.data.preparation import PreparedData, ValidatedData, needs_split_for_extraction, prepare_data
from probing.extraction.extractor import ActivationExtractor
from probing.extraction.storage.activations import Activations
from probing.extraction.token_activations import TokenActivations, check_free_memory
from probing.interventions.erasure.plan import plan_erasure
from probing.interventions.question import extract_question_activations, get_class_token_ids
from probing.models.lm_head import aggregate_answer_logits
from probing.models.loading.loader import ModelLoader, clear_model_cache
from probing.models.loading.untrained import UntrainedModelLoader
from probing.models.model_info import ModelInfo
from probing.models.wrapper import LOGITS_SITE
from probing.pipeline.identity import build_extraction_spec
from probing.pipeline.visible_texts import find_visible_texts
from probing.runtime.errors import ProbingError
from probing.tokenization.spec import ExtractionSpec


@dataclass(frozen=True)
class ModelOutputs:
    """The result of the extraction stage."""

    model_info: ModelInfo
    spec: ExtractionSpec
    device: torch.device  # The device that the later stages use.
    activations: Activations | TokenActivations
    transfer_activations: Sequence[Activations | TokenActivations] = ()
    zero_shot_logits: ZeroShotLogits | None = None
    visible_texts: VisibleTexts | None = None  # None for word labels and for precomputed activations.
    load_seconds: float = 0.0
    extract_seconds: float = 0.0

    @property
    def deferred_seconds(self) -> float:
        """The time that a token-pooled position has spent on extraction, which happens in the fitting stage."""
        sources = self.activations, *self.transfer_activations
        return sum(source.extract_seconds for source in sources if isinstance(source, TokenActivations))


def create_extractor(
    data: ValidatedData | PreparedData, config: Config, loader: ModelLoader | None = None
) -> ActivationExtractor:
    """Create the extractor of a run without loading weights. `loader` defaults to the model that `config` names."""
    spec = build_extraction_spec(data.rows, config)
    return ActivationExtractor.from_config(loader or ModelLoader(config), spec, config)


def extract_model_outputs(extractor: ActivationExtractor, data: PreparedData, config: Config) -> ModelOutputs:
    """Run the extraction stage, and time it separately from loading the model."""
    # The plan rejects an unusable model or position before any weights load.
    erasure_plan = plan_erasure(extractor, data, config) if config.erasure else None
    loader = extractor.loader
    start_time, previous_load_seconds = time.perf_counter(), loader.load_seconds
    activations, transfer_activations, zero_shot_logits = _extract_tensors(extractor, data, config)
    model_info = extractor.describe_model()
    load_seconds = loader.load_seconds - previous_load_seconds
    outputs = ModelOutputs(
        model_info=model_info,
        spec=extractor.spec,
        device=loader.device,
        activations=activations,
        transfer_activations=transfer_activations,
        zero_shot_logits=zero_shot_logits,
        visible_texts=find_visible_texts(extractor, data.rows.with_noise(config.noise, config.seed)),
        load_seconds=load_seconds,
        extract_seconds=time.perf_counter() - start_time - load_seconds,
    )
    if erasure_plan is None:
        return outputs
    # This rejects a checkpoint that lacks its LM head's weights before the fit. The erasure reuses the cached model.
    start_time = time.perf_counter()
    erasure_plan.loader.load_model(loader.device, LOGITS_SITE)
    return replace(outputs, load_seconds=load_seconds + time.perf_counter() - start_time)


def extract_untrained_activations(
    extractor: ActivationExtractor, data: PreparedData, config: Config
) -> Activations | TokenActivations:
    """Extract the rows' activations from the same architecture with random weights."""
    untrained_extractor = replace(extractor, loader=UntrainedModelLoader(extractor.loader, config.seed))
    try:
        return untrained_extractor.extract_probe_inputs(data.rows.with_noise(config.noise, config.seed))
    finally:
        if extractor.loader.preloaded_model:  # The untrained model must not stay in memory next to the caller's.
            clear_model_cache()


def fill_cache(extractor: ActivationExtractor, validated_data: ValidatedData, config: Config) -> None:
    """Write all model outputs that a run with `config` reads to the disk cache, without fitting probes."""
    if extractor.spec.is_token_pooled:
        raise ProbingError(
            f"position={config.position} is not cached: its probes are fitted while the model runs. Use probing-train."
        )
    if needs_split_for_extraction(config):
        data = prepare_data(validated_data.rows, config, validated_data.transfer_sources, extractor)
    else:
        data = PreparedData(validated_data.rows, splits=[], transfers=[])
    _extract_tensors(extractor, data, config)
    if config.causal:
        extract_question_activations(extractor, data, config)
    if config.baselines.untrained:
        extract_untrained_activations(extractor, data, config)


def _extract_tensors(
    extractor: ActivationExtractor, data: PreparedData, config: Config
) -> tuple[Activations | TokenActivations, list[Activations | TokenActivations], ZeroShotLogits | None]:
    zero_shot_logits = _extract_zero_shot_logits(extractor, data, config) if config.needs_zero_shot_logits else None
    activations = extractor.extract_probe_inputs(data.rows.with_noise(config.noise, config.seed))
    transfer_activations = [
        extractor.with_template(transfer.dataset.template).extract_probe_inputs(
            transfer.rows.with_noise(config.noise, config.seed)
        )
        for transfer in data.transfers
    ]
    token_sources = [source for source in (activations, *transfer_activations) if isinstance(source, TokenActivations)]
    if len(token_sources) > 1:
        check_free_memory(token_sources, extractor.loader.device)
    return activations, transfer_activations, zero_shot_logits


def _extract_zero_shot_logits(extractor: ActivationExtractor, data: PreparedData, config: Config) -> ZeroShotLogits:
    """Render each test row with `dataset.question`, and return the next-token logits of each class's answer."""
    class_token_ids = get_class_token_ids(extractor, data, config)
    test_rows = data.rows.with_noise(config.noise, config.seed).select_rows(data.test_indices)
    token_logits = extractor.with_question_template(str(config.dataset.question)).extract_next_token_logits(
        test_rows, [token_id for token_ids in class_token_ids for token_id in token_ids]
    )
    logits = token_logits.to_tensor()[0]
    return ZeroShotLogits.from_class_logits(
        aggregate_answer_logits(logits, class_token_ids, summed=False),
        aggregate_answer_logits(logits, class_token_ids),
        token_logits.truncated_count,
    )

"""The causal curve: add each layer's class direction to the question prompt, and measure the change in the answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import cast

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import normalize

from probing.analysis.baselines import ZeroShotLogits
from probing.analysis.depth.curve import Curve
from probing.analysis.depth.points import DepthEstimate, estimate_onset_depth
from probing.analysis.diagnostics.findings import Finding, report_uninformative_answers
from probing.analysis.evaluation import Evaluation
from probing.analysis.metrics import CLASSIFICATION
from probing.config.schema import Config
from probing.data.examples import LabelledExamples
from probing.data.preparation import PreparedData
from probing.extraction.extractor import ActivationExtractor
from probing.extraction.storage.activations import Activations
from probing.interventions.batched_patching import AdditiveIntervention
from probing.interventions.effects import (
    INTERVENTION_POSITIONS,
    CausalResult,
    EffectDistributions,
    compute_class_distance,
    compute_effects,
    locate_use_layer,
)
from probing.interventions.module import InterventionModule
from probing.interventions.question import extract_question_activations, get_class_token_ids
from probing.models.lm_head import aggregate_answer_logits
from probing.probes.directions import Directions
from probing.runtime.errors import ProbingError
from probing.runtime.trainer import create_trainer


def compute_causal_curve(
    extractor: ActivationExtractor,
    data: PreparedData,
    zero_shot_logits: ZeroShotLogits,
    evaluation: Evaluation,
    config: Config,
) -> CausalResult | Finding:
    """Return the causal curve, or a finding if the model's zero-shot answers do not separate the classes."""
    predictions, bootstrap, auc = evaluation.predictions, evaluation.bootstrap, CLASSIFICATION["auc"]
    answer_scores, targets = zero_shot_logits.summed_logits[:, 0], predictions.targets
    answer_predictions = predictions.with_logits(zero_shot_logits.summed_logits[None])
    answer_auc = answer_predictions.resample_scores(auc, bootstrap)[0].to_score()
    class_distance = compute_class_distance(answer_scores, targets, torch.ones_like(answer_scores)[None]).item()
    if not (answer_auc.interval.low > 0.5 and class_distance > 0):
        return report_uninformative_answers(answer_auc, zero_shot_logits.truncated_count)

    directions, projections = _fit_directions(extract_question_activations(extractor, data, config), data)
    sampled_indices = _sample_test_rows(evaluation.test.groups, config.causal_rows, config.seed)
    examples = data.rows.with_noise(config.noise, config.seed).select_rows(data.test_indices[sampled_indices])
    split_indices = np.repeat(np.arange(len(data.splits)), evaluation.split_sizes)[sampled_indices]
    plan = _InterventionPlan(examples, extractor.layers, directions, split_indices, config.seed)
    class_token_ids = get_class_token_ids(extractor, data, config)

    def estimate_effects(logits: Tensor) -> EffectDistributions:
        if not logits.isfinite().all():
            raise ProbingError(
                "The model's logits contain NaN or infinity after an intervention. "
                "Use precision=bf16 or precision=fp32."
            )
        score_changes = plan.compute_score_changes(aggregate_answer_logits(logits, class_token_ids).diff()[:, 0])
        return compute_effects(score_changes, sampled_indices, answer_scores, targets, bootstrap)

    interventions = plan.build_interventions(extractor.with_question_template(str(config.dataset.question)))
    answer_token_ids = [*class_token_ids[0], *class_token_ids[1]]
    callback = UseDepthCallback(estimate_effects, evaluation.curve)
    with create_trainer(extractor.loader.device, callbacks=[callback]) as trainer:
        module = InterventionModule(
            extractor.loader, interventions, plan.build_steering_vector, answer_token_ids, config.token_budget
        )
        trainer.predict(module, return_predictions=False)

    position_effects = {}
    for position, position_projections in zip(INTERVENTION_POSITIONS, projections):
        aucs = predictions.with_logits(position_projections[..., None]).compute_scores(auc)
        position_effects[position] = callback.effects.summarize_position(position, aucs)
    return CausalResult(answer_auc, callback.use_depth, position_effects, len(sampled_indices))


def _fit_directions(position_activations: list[Activations], data: PreparedData) -> tuple[Tensor, Tensor]:
    """Compute the difference of the class means on each split's training rows.

    Returns:
        The directions, [splits, positions, layers, features], and the projection of each test row onto its split's
        direction, [positions, layers, test rows].
    """
    position_count, layers = len(position_activations), position_activations[0].layers
    directions = torch.zeros(len(data.splits), position_count, len(layers), position_activations[0].feature_count)
    projections = torch.empty(position_count, len(layers), len(data.test_indices), dtype=torch.float64)
    for (position_index, activations), (layer_index, layer) in product(
        enumerate(position_activations), enumerate(layers)
    ):
        layer_activations, split_projections = activations.read_layers([layer], torch.device("cpu")), []
        for split_index, split in enumerate(data.splits):
            fitted = Directions.fit(layer_activations, data.rows.targets, split.train, 2)
            direction = directions[split_index, position_index, layer_index] = fitted.difference[0, 0]
            split_projections.append((layer_activations[0, split.test] - fitted.mean).double() @ direction.double())
        projections[position_index, layer_index] = torch.cat(split_projections)
    return directions, projections


def _sample_test_rows(groups: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return at most `max_count` sorted row indices. Whole groups are sampled, because they tend to share prefixes."""
    rng = np.random.default_rng([seed, *b"causal"])
    group_ranks = rng.permutation(groups.max() + 1)
    return np.sort(np.lexsort((rng.random(len(groups)), group_ranks[groups]))[:max_count])


@dataclass(frozen=True)
class _InterventionPlan:
    """The interventions for a sample of test rows, ordered by row.

    For each position and layer, a row has one intervention along the class direction and one orthogonal to it. Its last
    intervention adds a zero vector, and gives the reference score.
    """

    examples: LabelledExamples
    layers: list[int]
    directions: Tensor  # [splits, positions, layers, features]
    split_indices: np.ndarray  # For each row, the split in which it is a test row.
    seed: int

    @property
    def grid_shape(self) -> tuple[int, int, int]:
        """Return the shape of one row's interventions, excluding the reference."""
        return len(INTERVENTION_POSITIONS), len(self.layers), 2

    def build_interventions(self, question_extractor: ActivationExtractor) -> list[AdditiveIntervention]:
        """Return the location of every intervention in the prompts that `question_extractor` renders."""
        items_by_position = [
            question_extractor.build_items(self.examples, position) for position in INTERVENTION_POSITIONS
        ]
        interventions = []
        for row_items in zip(*items_by_position):
            ids = row_items[0].ids
            interventions += [
                AdditiveIntervention(ids, item.token_indices[0], layer)
                for item, layer, _ in product(row_items, self.layers, range(2))
            ]
            interventions.append(AdditiveIntervention(ids, len(ids) - 1, question_extractor.loader.layer_count - 1))
        return interventions

    def build_steering_vector(self, index: int) -> Tensor:
        """Return the vector [features] that intervention `index` adds, signed to point toward the opposite class."""
        grid_size = math.prod(self.grid_shape)
        row, grid_index = divmod(index, grid_size + 1)
        if grid_index == grid_size:
            return torch.zeros(self.directions.shape[-1])
        position_index, layer_index, is_orthogonal = map(int, np.unravel_index(grid_index, self.grid_shape))
        vector = self.directions[self.split_indices[row], position_index, layer_index]
        if is_orthogonal:
            rng = np.random.default_rng([self.seed, row, position_index, self.layers[layer_index], *b"null"])
            vector = _sample_orthogonal_vector(vector, rng)
        return -vector if self.examples.targets[row] else vector

    def compute_score_changes(self, answer_scores: Tensor) -> Tensor:
        """Subtract each row's reference from `answer_scores` [interventions], giving [rows, positions, layers, 2]."""
        row_scores = answer_scores.view(len(self.examples), -1)
        return (row_scores[:, :-1] - row_scores[:, -1:]).view(-1, *self.grid_shape)


def _sample_orthogonal_vector(direction: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a random vector that is orthogonal to `direction` and has the same norm."""
    noise = torch.from_numpy(rng.standard_normal(len(direction), np.float32))
    unit_direction = normalize(direction, dim=0)
    return normalize(noise - (noise @ unit_direction) * unit_direction, dim=0) * direction.norm()


class UseDepthCallback(Callback):
    """A callback that computes the effects and the use depth when an `InterventionModule` has finished.

    Args:
        estimate_effects: Converts the module's logits, [interventions, answer tokens], into effects.
        curve: The probes' curve, which provides the probed layers and the model's layer count.
    """

    effects: EffectDistributions
    use_depth: DepthEstimate | None

    def __init__(self, estimate_effects: Callable[[Tensor], EffectDistributions], curve: Curve) -> None:
        self.estimate_effects, self.curve = estimate_effects, curve

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.effects = self.estimate_effects(cast(InterventionModule, pl_module).logits)
        self.use_depth = None
        if self.curve.includes_last_layer:  # The use depth is relative to the largest effect, which is usually there.
            self.use_depth = estimate_onset_depth(locate_use_layer(self.effects, self.curve.layers), self.curve)

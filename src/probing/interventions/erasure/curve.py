"""The erasure curve: apply LEACE at one layer at a time, and measure the increase in the model's loss on test rows."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch.nn.functional import one_hot

from probing.analysis.bootstrap import Bootstrap, Interval
from probing.analysis.diagnostics.findings import Finding
from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.data.scale import TargetScale
from probing.extraction.storage.activations import Activations
from probing.interventions.edits import make_erasure
from probing.interventions.erasure.forward import EditedPass
from probing.interventions.erasure.module import ErasureModule
from probing.interventions.erasure.plan import ErasurePlan
from probing.interventions.erasure.result import ErasureResult, compute_control_band, resample_mean_increase
from probing.probes.leace import Eraser, fit_erasers
from probing.runtime.errors import ProbingError
from probing.runtime.trainer import create_trainer

_SHUFFLE_COUNT = 10  # Each prompt gets one of these controls, so their number does not affect the forward passes.


def compute_erasure_curve(
    plan: ErasurePlan, activations: Activations, data: PreparedData, bootstrap: Bootstrap, config: Config
) -> tuple[ErasureResult, Eraser]:
    """Return the erasure curve, and the eraser of the last split, whose probes are stored too."""
    erasers, layers = _fit_split_erasers(plan, activations, data, config.seed), activations.layers
    edits = [
        [[make_erasure(eraser, index) for index in range(len(layers))] for eraser in split_erasers]
        for split_erasers in erasers
    ]
    shuffle_indices = np.arange(len(plan.prompts)) % _SHUFFLE_COUNT
    passes = [
        EditedPass(prompt, layer, edits[split_index][eraser_index][layer_index])
        for prompt, split_index, shuffle_index in zip(plan.prompts, plan.split_indices, shuffle_indices)
        for layer_index, layer in enumerate(layers)
        for eraser_index in (0, 1 + shuffle_index)
    ]
    callback = ErasureCurveCallback(plan, shuffle_indices, bootstrap)
    with create_trainer(plan.loader.device, callbacks=[callback]) as trainer:
        trainer.predict(ErasureModule(plan.loader, passes, config.token_budget), return_predictions=False)
    return callback.result, erasers[-1][0]


def _fit_split_erasers(
    plan: ErasurePlan, activations: Activations, data: PreparedData, seed: int
) -> list[list[Eraser]]:
    """Return, for each split, the eraser of its training labels followed by those of the shuffled labels."""
    device = plan.loader.device if plan.loader.device.type == "cuda" else torch.device("cpu")  # MPS has no float64.
    rng, rows, split_concepts = np.random.default_rng([seed, *b"erasure control"]), data.rows, []
    for split, train_indices in zip(data.splits, plan.train_indices):
        if rows.classes:
            concept = one_hot(torch.tensor(rows.targets[train_indices]).long()).bool()
        else:
            scale = TargetScale.fit(data.scale, rows.targets[split.train])
            concept = torch.tensor(scale.transform(rows.targets[train_indices]))[:, None]
        shuffle_count = _SHUFFLE_COUNT if len(split.test) else 0
        permutations = [torch.from_numpy(rng.permutation(len(concept))) for _ in range(shuffle_count)]
        split_concepts.append([concept, *(concept[permutation] for permutation in permutations)])

    split_chunks: list[list[list[Eraser]]] = [[] for _ in data.splits]
    for layer in activations.layers:
        layer_activations = activations.read_layers([layer], device)
        for chunks, concepts, train_indices in zip(split_chunks, split_concepts, plan.train_indices):
            erasers = fit_erasers(layer_activations, concepts, torch.as_tensor(train_indices, device=device))
            chunks.append([eraser.to("cpu") for eraser in erasers])
    return [list(map(Eraser.concatenate_layers, zip(*chunks))) for chunks in split_chunks]


class ErasureCurveCallback(Callback):
    """A callback that computes the curve, its intervals and its control band when an `ErasureModule` has finished.

    The module's passes must be ordered by prompt, then by layer, then by true and shuffled labels.
    """

    result: ErasureResult

    def __init__(self, plan: ErasurePlan, shuffle_indices: np.ndarray, bootstrap: Bootstrap) -> None:
        self.plan, self.shuffle_indices, self.bootstrap = plan, torch.as_tensor(shuffle_indices), bootstrap

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        prompts, outputs = self.plan.prompts, cast(ErasureModule, pl_module).outputs.double()
        if not outputs.isfinite().all():
            raise ProbingError(
                "The model's logits contain NaN or infinity after erasure. Use precision=bf16 or precision=fp32."
            )
        base_losses, increases = outputs.view(len(prompts), -1, 2, 2).unbind(-1)
        token_counts = torch.tensor([len(prompt.scored_tokens) for prompt in prompts], dtype=torch.float64)
        increase = resample_mean_increase(increases[..., 0], token_counts, self.plan.test_indices, self.bootstrap)
        band = compute_control_band(increases[..., 1], token_counts, self.shuffle_indices)
        loss_names = {"kl_divergence" if prompt.target_ids is None else "cross_entropy" for prompt in prompts}
        if loss_names == {"kl_divergence"}:
            band = band.clamp_min(0)
        self.result = ErasureResult(
            loss=loss_names.pop() if len(loss_names) == 1 else "mixed",
            base_loss=(base_losses[:, 0, 0].sum() / token_counts.sum()).item(),
            loss_increase=increase.value.tolist(),
            loss_increase_interval=[Interval(*bounds) for bounds in increase.compute_interval().tolist()],
            control_band=[Interval(*bounds) for bounds in band.tolist()],
            rows=self.plan.row_count,
        )


def check_erasure(plan: ErasurePlan, result: ErasureResult) -> Iterator[Finding]:
    """Yield a finding if the loss is uninformative, or if no layer's increase exceeds the control band."""
    special_ids = set(plan.loader.tokenizer.all_special_ids)
    if plan.loader.is_encoder and all(special_ids.issuperset(prompt.target_ids or ()) for prompt in plan.prompts):
        yield Finding(
            "erasure_special_tokens",
            "The erasure curve measures the masked-LM loss at special tokens, which the model was never trained to "
            "predict. Use position=text_mean, a span or word labels.",
        )
    if not result.is_above_control.any():
        yield Finding(
            "erasure_within_control",
            "At no layer does erasing the concept increase the loss significantly more than erasing shuffled labels. "
            "The model may still use the concept nonlinearly, or read it at other tokens.",
        )

"""The LightningModule with which `Trainer.fit` trains the probes of all layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from probing.config.schema import ProbeConfig
from probing.data.preparation import PreparedData
from probing.extraction.storage.activations import Activations
from probing.extraction.storage.token_rows import TokenRows
from probing.extraction.token_activations import TokenActivations, estimate_peak_bytes
from probing.probes.cross_validation import SplitFitResult, evaluate_prefix_probes, fit_split
from probing.probes.decoding import LabelDecoder
from probing.probes.directions import Directions
from probing.probes.estimators.registry import get_estimator_class
from probing.probes.heads import HeadFitResult, fit_heads
from probing.probes.optim.features import choose_rank
from probing.probes.optim.losses import create_loss
from probing.probes.optim.pooled_solver import estimate_pooled_probe_bytes
from probing.probes.pooled import compute_logits
from probing.probes.probe import Probe
from probing.probes.results import FittedProbes, LayerProbes
from probing.probes.thresholds import compute_held_out_logits
from probing.runtime.memory import get_free_bytes
from probing.runtime.trainer import create_index_loader

_MAX_PLOTTED_ROWS = 1000


class StepOutput(NamedTuple):
    """The part of `FittedProbes` that one training step computes. Each tensor's first axis is that step's layers."""

    probe: Probe
    logits: Tensor
    control_logits: Tensor
    transfer_logits: list[Tensor]
    search_loss: Tensor
    C: Tensor
    objective: Tensor
    converged: Tensor
    components: Tensor
    directions: Directions
    held_out_logits: Tensor  # [layers, training rows]
    prefix_logits: Tensor
    code_bits: Tensor
    heads: HeadFitResult | None


class ProbeTrainingModule(LightningModule):
    """A module whose training step fits as many layers as the device has memory for, which is usually all."""

    def __init__(
        self,
        data: PreparedData,
        activations: Activations | TokenActivations,
        transfer_activations: Sequence[Activations | TokenActivations],
        metric: str,
        config: ProbeConfig,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.data, self.config = data, config
        self.activations, self.transfer_activations = activations, transfer_activations
        self.estimator_class = get_estimator_class(config.kind)
        classes, targets = data.rows.classes, data.rows.targets
        self.decoders = [LabelDecoder.fit(classes, targets[split.train], metric, data.scale) for split in data.splits]
        self.loss = create_loss(len(classes))
        self.plotted_indices = np.random.default_rng(0).permutation(data.test_indices)[:_MAX_PLOTTED_ROWS]
        self.step_outputs: list[StepOutput] = []

    def configure_optimizers(self) -> None:
        """Return no optimizer: each probe needs its own step size and stopping point, which the estimator manages."""

    def train_dataloader(self) -> DataLoader[int]:
        """Divide the layers into steps that fit the memory budget, and return each step's first layer index."""
        budget = self.config.memory_gb * 1e9 if self.config.memory_gb else 0.7 * get_free_bytes(self.device)
        layer_count, split = len(self.activations.layers), self.data.splits[-1]
        probe_count = max(self.config.search_folds, len(split.prefix_masks))
        if isinstance(self.activations, TokenActivations):
            probe_bytes = estimate_pooled_probe_bytes(self.decoders[-1].output_count, self.activations.token_count)
            transfer_sources = [source for source in self.transfer_activations if isinstance(source, TokenActivations)]
            free_bytes = budget - estimate_peak_bytes([self.activations, *transfer_sources])
            self._max_probe_count, self._layers_per_step = min(probe_count, max(2, int(free_bytes // probe_bytes))), 1
            return create_index_loader(range(layer_count))
        feature_count = self.activations.feature_count
        row_count, train_count = max(map(len, (self.activations, *self.transfer_activations))), len(split.train)
        # Each layer holds its activations, plus either a reordered copy or three copies of the training rows.
        data_bytes = 4 * feature_count * (row_count + max(row_count, 3 * train_count))
        data_bytes += 4 * 4 * choose_rank(train_count, feature_count) * train_count  # The eigendecomposition.
        probe_bytes = self.estimate_probe_bytes(train_count, feature_count)
        if head_shapes := self.activations.head_shapes:  # Each head has a probe, and a copy of its activations.
            probe_bytes = max(
                count * self.estimate_probe_bytes(train_count, size) for count, size in head_shapes.values()
            )
            data_bytes += 4 * feature_count * row_count
        self._max_probe_count = min(probe_count, max(2, int((budget - data_bytes) // probe_bytes)))
        step_count = math.ceil(layer_count / max(1, budget // (data_bytes + self._max_probe_count * probe_bytes)))
        self._layers_per_step = math.ceil(layer_count / step_count)
        return create_index_loader(range(0, layer_count, self._layers_per_step))

    def estimate_probe_bytes(self, row_count: int, feature_count: int) -> int:
        """Estimate the memory for one probe at one layer."""
        return self.estimator_class.estimate_probe_bytes(self.decoders[-1].output_count, row_count, feature_count)

    @torch.no_grad()
    def training_step(self, start_index: int) -> None:
        layers, splits = self.activations.layers[start_index : start_index + self._layers_per_step], self.data.splits
        inputs = self.activations.read_layers(layers, self.device)
        # The directions and principal components of a token-pooled probe are those of each row's mean token.
        activations, token_rows = (inputs.average_tokens(), inputs) if isinstance(inputs, TokenRows) else (inputs, None)
        fits, head_fits = [], []
        for split, decoder in zip(splits, self.decoders):
            labels = torch.tensor(decoder.scale.transform(self.data.rows.targets), device=self.device)
            arguments = labels, split, self.loss, self.config, self._max_probe_count
            if head_shapes := self.activations.head_shapes:
                fit, head_fit = fit_heads(activations, [head_shapes[layer] for layer in layers], *arguments)
                head_fits.append(head_fit)
            else:
                fit = fit_split(activations, *arguments, token_rows)
            fits.append(fit)

        logits = [compute_logits(fit.probe, inputs) for fit in fits]
        control_logits = [compute_logits(fit.control, inputs)[:, split.test] for fit, split in zip(fits, splits)]
        class_count = len(self.data.rows.classes)
        prefix_results = [
            evaluate_prefix_probes(fit.prefix_probes, inputs, labels, split, self.loss, class_count)
            for fit, split in zip(fits, splits)
            if fit.prefix_probes
        ]
        components = fits[-1].pca_projection(activations[:, self.plotted_indices])
        directions = Directions.fit(activations, labels.cpu().numpy(), splits[-1].train, class_count)
        del inputs, activations, token_rows  # Free the memory for the activations of the transfer sets.
        self.record_step(layers, fits, logits, control_logits, components, directions, prefix_results, head_fits)

    def record_step(
        self,
        layers: Sequence[int],
        fits: Sequence[SplitFitResult],
        logits: Sequence[Tensor],
        control_logits: Sequence[Tensor],
        components: Tensor,
        directions: Directions,
        prefix_results: Sequence[tuple[Tensor, Tensor]] = (),
        head_fits: Sequence[HeadFitResult] = (),
    ) -> None:
        """Apply the last split's probes to the transfer sets, and append the `StepOutput` of `layers` on the CPU.

        Args:
            layers: The layers of this step.
            fits: The fit of each split.
            logits: For each split, its probe's logits for all rows.
            control_logits: For each split, its control's logits for its test rows.
            components: The principal components of the rows at `plotted_indices`.
            directions: The directions of the last split.
            prefix_results: For each split, the output of `evaluate_prefix_probes`. Empty without `probe.mdl`.
            head_fits: For each split, the results of all heads. Empty unless `site=attention_heads`.
        """
        final_fit, splits = fits[-1], self.data.splits
        test_logits = torch.cat([tensor[:, split.test] for tensor, split in zip(logits, splits)], 1)
        held_out_logits = compute_held_out_logits(
            final_fit.fold_logits, logits[-1][:, splits[-1].train, 0], splits[-1].search_folds
        )
        prefix_logits = torch.empty(len(layers), 0, *test_logits.shape[1:])
        code_bits = torch.full((len(layers),), torch.nan)
        if prefix_results:
            prefix_logits, code_bits = torch.cat([result[0] for result in prefix_results], 2), prefix_results[-1][1]
        self.step_outputs.append(
            StepOutput(
                probe=final_fit.probe.to("cpu"),
                logits=test_logits.cpu(),
                control_logits=torch.cat(list(control_logits), 1).cpu(),
                transfer_logits=[
                    compute_logits(final_fit.probe, transfer.read_layers(layers, self.device)).cpu()
                    for transfer in self.transfer_activations
                ],
                search_loss=torch.stack([fit.search_loss for fit in fits], 1).cpu(),
                C=torch.stack([fit.C for fit in fits], 1).cpu(),
                objective=torch.stack([fit.objective for fit in fits], 1).cpu(),
                converged=torch.stack([fit.converged for fit in fits], 1).cpu(),
                components=components.float().cpu(),
                directions=directions,
                held_out_logits=held_out_logits.float().cpu(),
                prefix_logits=prefix_logits.cpu(),
                code_bits=code_bits.cpu(),
                heads=HeadFitResult.concatenate_splits(head_fits) if head_fits else None,
            )
        )

    def collect_results(self) -> FittedProbes:
        """Concatenate the outputs of all training steps along the layer axis."""
        outputs, examples = self.step_outputs, self.data.rows
        probe = type(outputs[0].probe).concatenate_layers([output.probe for output in outputs])
        directions = Directions.concatenate_layers([output.directions for output in outputs])
        held_out_negatives = None
        if len(examples.classes) == 2:
            is_negative = examples.targets[self.data.splits[-1].train] == 0
            held_out_negatives = torch.cat([output.held_out_logits for output in outputs])[:, is_negative]
        head_fits = [output.heads for output in outputs if output.heads]
        return FittedProbes(
            probes=LayerProbes(probe, self.activations.layers, self.decoders[-1], directions, held_out_negatives),
            prefix_logits=torch.cat([output.prefix_logits for output in outputs]),
            code_bits=torch.cat([output.code_bits for output in outputs]),
            decoders=self.decoders,
            logits=torch.cat([output.logits for output in outputs]),
            control_logits=torch.cat([output.control_logits for output in outputs]),
            transfer_logits=[torch.cat(chunks) for chunks in zip(*(output.transfer_logits for output in outputs))],
            search_loss=torch.cat([output.search_loss for output in outputs]),
            C=torch.cat([output.C for output in outputs]),
            objective=torch.cat([output.objective for output in outputs]),
            converged=torch.cat([output.converged for output in outputs]),
            plotted_indices=self.plotted_indices,
            components=torch.cat([output.components for output in outputs]),
            heads=HeadFitResult.concatenate_layers(head_fits) if head_fits else None,
        )

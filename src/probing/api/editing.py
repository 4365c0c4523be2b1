"""The methods of `Result` that edit the hidden states of a model."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real

import numpy as np
from torch import Tensor, nn

from probing.api.predictor import Predictor
from probing.api.types import DirectionKind
from probing.inference.head_steering import apply_additions, get_head_directions
from probing.inference.outputs import resolve_probe_layer
from probing.inference.steering import ReusableContext, apply_edit
from probing.interventions.edits import HiddenStateEdit, make_ablation, make_addition, make_erasure
from probing.runs.migrations.format_2_directions import describe_invalid_directions
from probing.runs.record import Run
from probing.runtime.errors import ProbingError


class ActivationEditor(Predictor):
    """A base class of `Result`, with the directions of a run and the edits that use them."""

    _run: Run

    def direction(
        self, layer: int | None = None, kind: DirectionKind = "mean_difference", *, label: object = None
    ) -> Tensor:
        """Return the direction of a class in the model's unstandardized activation space.

        Args:
            layer: The layer of the activations. Defaults to `best_layer`.
            kind: `"mean_difference"` is the mean training activation of class `label` minus that of the other classes.
                `"probe"` is the weight vector of a linear probe.
            label: The class that the direction points to. It defaults to the positive one of two classes, and is
                required for more than two. Omit it for regression, where the direction points to higher targets.

        Returns:
            A tensor of shape `[features]`, which is not normalized. With `site="attention_heads"`, it is zero outside
            the layer's best head.

        Raises:
            ProbingError: If an argument is invalid, or `kind="probe"` is used with a non-linear probe. Runs of earlier
                releases raise it if they stored no class means, or if their mean pooling included the attention sink.
        """
        if message := describe_invalid_directions(self._run):
            raise ProbingError(message)
        layer = resolve_probe_layer(self._run, layer)
        if self._run.heads and kind == "mean_difference":
            return get_head_directions(self._run, 1, layer, kind, label)[layer]
        return self._run.probes.get_direction(layer, kind, label)

    def steer(
        self,
        model: nn.Module,
        strength: float = 1.0,
        layer: int | None = None,
        *,
        kind: DirectionKind = "mean_difference",
        label: object = None,
        head_count: int | None = None,
        **options: object,
    ) -> AbstractContextManager[None]:
        """Add a multiple of `Result.direction` to every token's activation at the run's site.

        Example:
            with result.steer(model, strength=2):
                model.generate(**inputs)

        Args:
            model: The loaded model that the caller runs inside the `with` block.
            strength: The multiplier of the direction. A negative value steers away from `label`.
            layer: The layer to edit. Defaults to `best_layer`.
            kind: The kind of direction, as for `Result.direction`.
            label: The class to steer toward, as for `Result.direction`.
            head_count: With `site="attention_heads"`, the number of heads to edit, each along its own mean difference.
                The heads with the lowest cross-validated loss are selected from all layers, or from `layer` if set.
            **options: The model options of `Predictor`.

        Returns:
            A reusable context manager, which removes its hooks on exit.

        Raises:
            ProbingError: If an argument is invalid. Entering the context raises it if `model` differs from the run's
                model, or if the run's site cannot be edited.
        """
        if not isinstance(strength, Real | Tensor) or np.ndim(strength) or not math.isfinite(strength):
            raise ProbingError(f"strength={strength!r} must be a finite number.")
        if head_count is not None:
            directions = get_head_directions(self._run, head_count, layer, kind, label)
            vectors = {index: float(strength) * direction for index, direction in directions.items()}
            runner = self._create_runner_for_loaded_model(model, options)
            return ReusableContext(partial(apply_additions, runner, vectors))
        edit = make_addition(float(strength) * self.direction(layer, kind, label=label))
        return self._create_edit_context(model, layer, edit, options)

    def ablate(
        self,
        model: nn.Module,
        layer: int | None = None,
        *,
        kind: DirectionKind = "mean_difference",
        label: object = None,
        **options: object,
    ) -> AbstractContextManager[None]:
        """Mean-ablate `Result.direction`: set every token's component along it to the mean of the training rows.

        In a decoder, the first token of each sequence is not edited. It is the attention sink, whose activation is so
        large that ablating any direction from it disrupts the model.

        Args:
            model: The loaded model that the caller runs inside the `with` block.
            layer: The layer to edit. Defaults to `best_layer`.
            kind: The kind of direction, as for `Result.direction`.
            label: The class whose direction is ablated, as for `Result.direction`.
            **options: The model options of `Predictor`.

        Returns:
            A reusable context manager, which removes its hooks on exit.

        Raises:
            ProbingError: If an argument is invalid. Entering the context raises it if `model` differs from the run's
                model, or if the run's site cannot be edited.
        """
        mean = self._run.probes.get_mean(resolve_probe_layer(self._run, layer))
        edit = make_ablation(self.direction(layer, kind, label=label), mean)
        return self._create_edit_context(model, layer, edit, options, skips_attention_sink=True)

    def erase_concept(
        self, model: nn.Module, layer: int | None = None, **options: object
    ) -> AbstractContextManager[None]:
        """Apply the run's LEACE eraser to every token's hidden state at the output of one block.

        It requires a run with `erasure=True` (see docs/erasure.md). In a decoder, the first token of each sequence is
        not edited, as in `Result.ablate`.

        Example:
            with result.erase_concept(model, layer=12):
                loss = model(**inputs, labels=inputs.input_ids).loss

        Args:
            model: The loaded model that the caller runs inside the `with` block.
            layer: The layer to edit. Defaults to `best_layer`.
            **options: The model options of `Predictor`.

        Returns:
            A reusable context manager, which removes its hooks on exit.

        Raises:
            ProbingError: If the run has no eraser, or an argument is invalid. Entering the context raises it if
                `model` differs from the run's model.
        """
        run = self._run
        if run.eraser is None:
            raise ProbingError("erase_concept requires an eraser, which this run lacks. Retrain it with erasure=True.")
        edit = make_erasure(run.eraser, run.probes.layers.index(resolve_probe_layer(run, layer)))
        return self._create_edit_context(model, layer, edit, options, skips_attention_sink=True)

    def _create_edit_context(
        self,
        model: nn.Module,
        layer: int | None,
        edit: HiddenStateEdit,
        options: Mapping[str, object],
        skips_attention_sink: bool = False,
    ) -> AbstractContextManager[None]:
        runner = self._create_runner_for_loaded_model(model, options)
        return ReusableContext(
            partial(apply_edit, runner, resolve_probe_layer(self._run, layer), edit, skips_attention_sink)
        )

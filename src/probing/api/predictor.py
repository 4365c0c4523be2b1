"""The `Predictor` class, which applies trained probes to new inputs."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, cast

import pandas as pd
from more_itertools import always_iterable
from torch import Tensor, nn

from probing.api import inputs
from probing.api.activations import is_activations, to_activation_tensor
from probing.api.options import check_api_config, check_inference_options, reject_model_options, select_settings
from probing.api.types import ActivationsLike, ModelLike, PathLike, Texts
from probing.inference.monitor import TokenMonitor, attach_monitor
from probing.inference.outputs import ProbeOutputs, resolve_false_positive_rate, resolve_probe_layer
from probing.inference.runner import ProbeRunner, create_runner
from probing.inference.steering import ReusableContext
from probing.inference.token_scoring import score_tokens
from probing.runs.exported import ExportedProbe, ProbeSource, load_exported_probe
from probing.runs.serialization import build_probe_metadata
from probing.runs.stored import Json
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.errors import ProbingError
from probing.tokenization.positions import get_span_columns


class Predictor:
    """Trained probes, with the methods that apply them to new inputs.

    `probing.load_probe` returns instances, and `Result` is a subclass.

    Each method that runs a model accepts these **model options** as keywords:

    - `tokenizer`: the tokenizer of a loaded model. By default it is loaded by the model's name.
    - `other_weights`: if True, the model may be a fine-tune or another checkpoint with the same shape. By default it
      must be the model that the probes were trained on.
    - `max_tokens`: a larger token limit than the run's.
    - The settings that control loading and execution, such as `device_map`, `token_budget` and `trust_remote_code`.

    Any other option raises `ProbingError`. The template, site, position and precision are always those of the run.
    """

    def __init__(
        self, run: ProbeSource, model: nn.Module | None = None, options: Mapping[str, object] | None = None
    ) -> None:
        """Wrap the probes of a run or of an exported file.

        Args:
            run: The run record, or the content of the file.
            model: The run's model, if the caller passed it already loaded.
            options: The keyword options with which to load or execute the run's model again.
        """
        self._run, self._model, self._options = run, model, options or {}

    @cached_property
    def card(self) -> Json:
        """The metadata of the probes: the model, the extraction settings, the layers and the classes."""
        return self._run.metadata if isinstance(self._run, ExportedProbe) else build_probe_metadata(self._run)

    @property
    def best_layer(self) -> int:
        """The layer selected on the training rows, which is the default `layer` of every method."""
        return self._run.best_layer

    @use_full_precision()
    def predict(
        self,
        texts: Texts | ActivationsLike,
        layer: int | None = None,
        *,
        model: ModelLike | None = None,
        false_positive_rate: float | None = None,
        positive: object = None,
        **options: object,
    ) -> pd.DataFrame:
        """Predict the labels of new texts with the probe of one layer. Only the blocks up to that layer run.

        Args:
            texts: Texts in any form that `probing.probe` accepts, or activations `[layers, rows, features]` as
                `probing.extract` returns them. Probes from `probing.fit_probes` accept only activations.
            layer: The layer whose probe is used. Defaults to `best_layer`.
            model: A preset name, Hub ID, directory or loaded model. Defaults to the run's model.
            false_positive_rate: The target false-positive rate of a binary probe. The threshold is calibrated on
                cross-validated scores of the training rows. An exported probe may have a default.
            positive: The run's positive class, as a confirmation. `false_positive_rate` requires it if the run guessed
                that class from labels such as safe/unsafe.
            **options: The model options of `Predictor`. If the run used spans, also `span`, with one span per text.

        Returns:
            A DataFrame with one row per text and the column `prediction`. It keeps the pandas index of `texts`.

            - Two classes add `probability`, for the positive class.
            - More classes add `probability`, for the predicted class, and `probability_CLASS` for each class.
            - `false_positive_rate` adds `threshold`.
            - Word-level probes return one row per word, and add `row` and `word`.
            - Probes of responses generate a `response` to each text. With several samples, they return one row per
              sample, and add `row` and `sample`.

        Raises:
            ProbingError: If an argument is invalid, `layer` has no probe, or `model` differs from the run's model.
        """
        run = self._run
        false_positive_rate = resolve_false_positive_rate(run, false_positive_rate)
        layer = resolve_probe_layer(run, layer, false_positive_rate, positive)
        if self._is_activation_input(texts):
            activations = to_activation_tensor(cast(ActivationsLike, texts))
            reject_model_options(model, options)
            return ProbeOutputs.from_activations(run, activations, layer).predict(layer, false_positive_rate)

        texts = cast(Texts, texts)
        span = inputs.resolve_span(texts, options, get_span_columns(run.spec))
        examples = inputs.parse_inference_examples(run.spec, texts, span, run.spec.by_word)
        outputs = ProbeOutputs.from_examples(self._create_runner(model, options), examples, [layer])
        predictions = outputs.predict(layer, false_positive_rate)
        if isinstance(texts, pd.Series | pd.DataFrame):
            return predictions.set_axis(texts.index[predictions.get("row", slice(None))])
        return predictions

    @use_full_precision()
    def score_tokens(
        self,
        texts: Texts,
        layer: int | Iterable[int] | Literal["all"] | None = None,
        *,
        model: ModelLike | None = None,
        **options: object,
    ) -> pd.DataFrame:
        """Apply a probe to every token of each text's prompt, regardless of the position that it was trained at.

        A probe of responses generates a response to each text, and also scores its tokens.

        Args:
            texts: Texts in any form that `probing.probe` accepts.
            layer: A layer, several layers, or `"all"`. Defaults to `best_layer`.
            model: A preset name, Hub ID, directory or loaded model. Defaults to the run's model.
            **options: The model options of `Predictor`, and `span` for `position=span_all`.

        Returns:
            A DataFrame with one row per layer and token. It has the columns of `Predictor.predict` and the following.

            - `row`: the index of the text.
            - `sample`, with several responses per text: the index of the response.
            - `layer` and `token`.
            - `part`: the template field or message role that contains the token, or `"response"`.
            - `start` and `end`: the token's character offsets in that part.
            - `contribution`, for a token-pooled probe: the token's weight in its text's score.
            - `sequence_prediction` and `sequence_probability`, for a token-pooled probe: the result for the text.

        Raises:
            ProbingError: If an argument is invalid, `layer` has no probe, `model` differs from the run's model, or the
                probes come from `probing.fit_probes`.
        """
        run = self._run
        requested: Iterable[Any] = (
            run.probes.layers if isinstance(layer, str) and layer == "all" else always_iterable(layer)
        )
        layers = sorted({resolve_probe_layer(run, index) for index in requested}) or [run.best_layer]
        runner = self._create_runner(model, options)
        span = inputs.resolve_span(texts, options, get_span_columns(run.spec)) if run.spec.is_token_pooled else None
        examples = inputs.parse_inference_examples(run.spec, texts, span, by_word=None)
        return score_tokens(runner, examples, layers).to_table()

    def monitor(
        self, model: nn.Module, layer: int | None = None, *, token_mask: Tensor | None = None, **options: object
    ) -> AbstractContextManager[TokenMonitor]:
        """Score every token that a loaded model processes, without additional forward passes.

        Example:
            with result.monitor(model) as monitor:
                model.generate(**inputs)
            print(monitor.probabilities)

        Args:
            model: The loaded model that the caller runs inside the `with` block.
            layer: The layer whose probe is used. Defaults to `best_layer`.
            token_mask: For a token-pooled probe, a boolean tensor `[batch, tokens]` that selects the input tokens to
                pool. It is required if `position` names a part that token IDs do not identify, such as `user_all`.
            **options: The model options of `Predictor`.

        Returns:
            A reusable context manager that yields a `TokenMonitor`. Its scores remain readable after the block.

        Raises:
            ProbingError: If `model` is not loaded, or `layer` has no probe. Entering the context raises it if `model`
                differs from the run's model. Inside the context, beam search, assisted decoding and continuous
                batching raise it.
        """
        runner = self._create_runner_for_loaded_model(model, options)
        if token_mask is not None:
            if not self._run.spec.is_token_pooled:
                raise ProbingError("token_mask requires a token-pooled probe, with position=all or NAME_all. Omit it.")
            if not isinstance(token_mask, Tensor) or token_mask.ndim != 2:
                raise ProbingError("token_mask must be a tensor of shape [batch, tokens].")
            token_mask = token_mask.bool()
        return ReusableContext(partial(attach_monitor, runner, resolve_probe_layer(self._run, layer), token_mask))

    def _is_activation_input(self, texts: Texts | ActivationsLike) -> bool:
        # A run without a model fingerprint comes from `fit_probes`, and accepts only activations.
        return self._run.model.fingerprint is None or is_activations(texts)

    def _create_runner_for_loaded_model(self, model: nn.Module, options: Mapping[str, object]) -> ProbeRunner:
        if not isinstance(model, nn.Module):
            raise ProbingError(f"model must be a loaded torch.nn.Module, got {type(model).__name__}.")
        return self._create_runner(model, options)

    def _create_runner(self, model: ModelLike | None, options: Mapping[str, object]) -> ProbeRunner:
        """Create a runner on `model`, or by default on the run's model with the options that it was loaded with."""
        all_options = options
        if model is None or model is self._model:
            model, all_options = self._model, {**self._options, **options}
        runner = create_runner(self._run, model, select_settings(all_options), all_options.get("tokenizer"))
        check_api_config(runner.config)
        check_inference_options(options)
        return runner

    def __repr__(self) -> str:
        names = ("model", "kind", "site", "position", "best_layer", "classes", "false_positive_rate", "threshold")
        return f"Predictor({', '.join(f'{name}={self.card.get(name)!r}' for name in names)})"


def load_probe(path: PathLike) -> Predictor:
    """Load an exported probe.

    Args:
        path: A file that `Result.export_probe` or `probing-export` wrote.

    Returns:
        A `Predictor`. Its methods verify that the model is the one that the probe was trained on.

    Raises:
        ProbingError: If `path` is not an exported probe, is corrupt, or is from a later release.
    """
    return Predictor(load_exported_probe(Path(path).expanduser()))

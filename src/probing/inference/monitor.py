"""Hooks that apply a probe to each token while the caller runs the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from probing.inference.forward_passes import ForwardPass, ForwardPassTracker
from probing.inference.generation import FinishedRows, GenerationTracker, raise_unsupported_mode
from probing.inference.runner import ProbeRunner
from probing.inference.sequence_pooling import PooledTokenSelector
from probing.inference.steering import get_verified_hook_point, recreate_runner
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper, force_eager_mode
from probing.probes.decoding import LabelDecoder
from probing.probes.pooled import PooledProbe
from probing.probes.probe import Probe
from probing.runs.exported import compute_default_threshold
from probing.runtime.errors import ProbingError


class _PassScores(NamedTuple):
    start_index: int  # The position of the pass's first token in the sequence.
    scores: Tensor  # [batch, tokens, outputs], from `Probe.compute_scores`.
    is_padding: Tensor  # [batch, tokens], from the attention mask.
    input_ids: Tensor | None  # [batch, tokens]. Only a token-pooled probe needs them.
    finished_rows: FinishedRows | None  # The rows that had finished before this pass of `generate`.


class TokenMonitor:
    """The per-token probe scores of the most recent batch of sequences, which `Predictor.monitor` yields.

    A forward pass that continues from the KV cache of the previous pass appends its tokens. Any other pass replaces
    the scores, with NaN for the tokens in its cache. The last generated token has no score, because `generate` never
    passes it through the model.

    Args:
        probe: The probe of a single layer.
        decoder: The mapping from the probe's logits to classes or regression targets.
        selector: For a token-pooled probe, the rule that selects the tokens to pool.
        logit_threshold: The threshold of an exported token-pooled probe, if it has one.
    """

    def __init__(
        self,
        probe: Probe,
        decoder: LabelDecoder,
        selector: PooledTokenSelector | None = None,
        logit_threshold: float | None = None,
    ) -> None:
        self._probe, self._device_probe, self._decoder = probe, probe, decoder
        self._selector, self._logit_threshold = selector, logit_threshold
        self._prompt_length: int | None = None  # None if the recorded passes are not from `generate`.
        self._is_attached = False
        self._passes: list[_PassScores] = []
        self._is_continuous_batch = False

    @property
    def probabilities(self) -> Tensor:
        """The class probabilities of each token.

        Returns:
            A CPU tensor `[batch, tokens]` for the positive class, or `[batch, tokens, classes]` for more than two
            classes. Padding tokens are NaN, including those after a row's EOS token.

        Raises:
            ProbingError: If the probe was trained with `task="regression"`.
        """
        return self._to_probabilities(self._assemble_logits().float())

    @property
    def predictions(self) -> Tensor:
        """The prediction for each token.

        Returns:
            A float64 CPU tensor `[batch, tokens]` of indices into `result.card["classes"]`, or of regression values in
            the units of the targets. Padding tokens are NaN.
        """
        return self._to_predictions(self._assemble_logits())

    @property
    def sequence_probabilities(self) -> Tensor:
        """A token-pooled probe's class probabilities for each sequence so far, without its last generated token.

        Returns:
            A float64 CPU tensor `[batch]` for the positive class, or `[batch, classes]` for more than two classes.
            A sequence is NaN if it has no token to pool yet, or if the monitor did not see one of them.

        Raises:
            ProbingError: If the probe is not token-pooled, has numeric targets, or needs `token_mask`.
        """
        return self._to_probabilities(self._compute_sequence_logits())

    @property
    def sequence_predictions(self) -> Tensor:
        """A token-pooled probe's prediction for each sequence so far. It uses the exported threshold, if any.

        Returns:
            A float64 CPU tensor `[batch]` of class indices or regression values, like `predictions`.
        """
        logits = self._compute_sequence_logits()
        if self._logit_threshold is not None:
            logits = logits - self._logit_threshold + self._decoder.thresholds
        return self._to_predictions(logits)

    def make_stopping_criteria(self, threshold: float | None = None) -> StoppingCriteriaList:
        """Create the `stopping_criteria` of `generate`, which end each sequence whose probability exceeds `threshold`.

        The probability is `sequence_probabilities` for a token-pooled probe, and otherwise that of the latest token.
        A token is scored while the next one is generated, so a sequence ends one token after it crosses the threshold.

        Args:
            threshold: A probability of the positive class. A token-pooled probe that was exported with a
                `false_positive_rate` has a default.

        Returns:
            The criteria, which are valid until this monitor's `with` block exits.

        Raises:
            ProbingError: If the probe does not have two classes, `threshold` is invalid, or `token_mask` is needed.
        """
        if len(self._decoder.classes) != 2:
            raise ProbingError(
                f"Stopping criteria need two classes, not {len(self._decoder.classes) or 'numeric targets'}."
            )
        if self._selector is not None:
            self._selector.check_prompt_rule(has_prompt_length=True)
        if threshold is None and self._logit_threshold is not None:
            logit_threshold = self._logit_threshold
        elif isinstance(threshold, Real) and 0 < float(threshold) < 1:
            logit_threshold = math.log(threshold) - math.log1p(-threshold)
        else:
            raise ProbingError(
                f"threshold={threshold!r} must be a probability between 0 and 1. Only a token-pooled probe that was "
                "exported with a false_positive_rate has a default."
            )
        return StoppingCriteriaList([_ThresholdCriteria(self._compute_stopping_logits, logit_threshold)])

    def register_hooks(self, wrapper: ModelWrapper, hook_point: HookPoint) -> ExitStack:
        """Start scoring the hidden states at a hook point. `Result.monitor` calls this on entry.

        Args:
            wrapper: The model to monitor.
            hook_point: The location in that model of the activations that the probe was trained on.

        Returns:
            A context manager that removes the hooks on exit.
        """
        hooks, subtrahends = ExitStack(), list[Tensor]()
        pass_tracker = ForwardPassTracker(wrapper)
        generation_tracker = GenerationTracker(pass_tracker)

        def store_subtrahend(hidden_states: Tensor) -> None:
            if not generation_tracker.is_in_callback:
                subtrahends.append(wrapper.flatten_tokens(hidden_states, *pass_tracker.current_pass.shape).clone())

        def score_hidden_states(hidden_states: Tensor) -> None:
            if generation_tracker.is_in_callback:
                return
            hidden_states = wrapper.flatten_tokens(hidden_states, *pass_tracker.current_pass.shape)
            if hook_point.subtrahend:
                hidden_states = hidden_states - subtrahends.pop()
            self._record_pass(hidden_states, pass_tracker.current_pass, generation_tracker)

        self._is_attached = True
        hooks.callback(setattr, self, "_is_attached", False)
        hooks.enter_context(pass_tracker.register_hooks())
        hooks.enter_context(generation_tracker.register_hooks(wrapper.model))
        if hook_point.subtrahend:
            hooks.enter_context(hook_point.subtrahend.register_reader(store_subtrahend))
        hooks.enter_context(
            hook_point.register_reader(score_hidden_states, before_other_hooks=hook_point.subtrahend is not None)
        )
        return hooks

    def _record_pass(self, hidden_states: Tensor, forward_pass: ForwardPass, generation: GenerationTracker) -> None:
        """Score `hidden_states` `[batch * tokens, features]` on their own device, which avoids a synchronization."""
        # A batching manager that predates the monitor runs in its own thread, so the error is raised on access.
        self._is_continuous_batch = forward_pass.is_continuous_batch
        self._device_probe = self._device_probe.to(hidden_states.device, torch.float32)  # MPS has no float64.
        with torch.autocast(hidden_states.device.type, enabled=False):
            scores = self._device_probe.compute_scores(hidden_states.detach()[None])[0].unflatten(0, forward_pass.shape)
        if not (forward_pass.continues_previous_pass and self._passes and len(self._passes[-1].scores) == len(scores)):
            self._passes = []
        if generation.is_generating and generation.finished_rows is None:  # No token has been generated yet.
            self._prompt_length = forward_pass.start_index + scores.shape[1]
        elif not (generation.is_generating or self._passes):
            self._prompt_length = None
        input_ids = None if self._selector is None or forward_pass.input_ids is None else forward_pass.input_ids.clone()
        is_padding = forward_pass.compute_padding_mask()
        self._passes.append(
            _PassScores(forward_pass.start_index, scores, is_padding, input_ids, generation.finished_rows)
        )

    def _assemble_logits(self) -> Tensor:
        """Return the logits `[batch, tokens, outputs]` of all recorded passes."""
        if self._is_continuous_batch:
            raise_unsupported_mode("continuous batching")
        if not self._passes:
            return torch.empty(0, 0, self._decoder.output_count, dtype=torch.float64)
        _, scores, is_padding, _, finished_rows = _merge_passes(self._passes)
        logits = self._probe.to_logits(scores.cpu().flatten(0, 1)[None])[0].unflatten(0, scores.shape[:2])
        logits = logits.masked_fill(is_padding.cpu()[..., None], torch.nan)
        # On an accelerator, `generate` may run one more pass after all rows have finished, and discard it.
        return logits if finished_rows is None else logits[:, : int(finished_rows.lengths.max()) - 1]

    def _compute_sequence_logits(self) -> Tensor:
        """Return the pooled logits `[batch, outputs]` of the recorded sequences."""
        if self._selector is None:
            raise ProbingError(
                "Only a token-pooled probe has sequence scores. Train with position=all or NAME_all, or use "
                "monitor.probabilities."
            )
        if self._is_continuous_batch:
            raise_unsupported_mode("continuous batching")
        if not self._passes:
            return torch.empty(0, self._decoder.output_count, dtype=torch.float64)
        _, scores, is_padding, input_ids, finished_rows = _merge_passes(self._passes)
        is_token = ~is_padding
        if finished_rows is not None:
            # A row's last token passes through the model only if other rows continue, so it is always omitted.
            lengths = finished_rows.lengths if finished_rows.are_padded else finished_rows.lengths.max()[None]
            is_token &= torch.arange(scores.shape[1], device=scores.device) < lengths.to(scores.device)[:, None] - 1
        mask = self._selector.select_tokens(cast(Tensor, input_ids), is_token, self._prompt_length)
        state = cast(PooledProbe, self._device_probe).compute_state(scores[None], mask)
        return cast(PooledProbe, self._probe).to_sequence_logits(state.cpu())[0]

    def _compute_stopping_logits(self) -> Tensor:
        """Return the logits `[batch]` that the stopping criteria compare with the threshold."""
        if not self._is_attached or not self._passes:
            raise ProbingError("Use the stopping criteria on the monitored model, inside their monitor's `with` block.")
        if self._selector is None:
            return self._probe.to_logits(self._passes[-1].scores[None, :, -1].cpu())[0, :, 0]
        self._passes = [_merge_passes(self._passes)]  # Otherwise each step would loop over all earlier steps.
        return self._compute_sequence_logits()[:, 0]

    def _to_probabilities(self, logits: Tensor) -> Tensor:
        if not self._decoder.classes:
            raise ProbingError(
                "Probes trained with task=regression have no probabilities. Use monitor.predictions or "
                "monitor.sequence_predictions."
            )
        return logits[..., 0].sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)

    def _to_predictions(self, logits: Tensor) -> Tensor:
        predictions = torch.as_tensor(self._decoder.decode_logits(logits)).double()
        return predictions.masked_fill(logits[..., 0].isnan(), torch.nan)


class _ThresholdCriteria(StoppingCriteria):
    def __init__(self, compute_logits: Callable[[], Tensor], logit_threshold: float) -> None:
        self._compute_logits, self._logit_threshold = compute_logits, logit_threshold

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Any:
        return (self._compute_logits() > self._logit_threshold).to(input_ids.device)


def _merge_passes(passes: Sequence[_PassScores]) -> _PassScores:
    """Return one pass over the whole sequences. Later passes overwrite earlier ones, and unseen tokens are NaN."""
    passes = list(passes)  # `generate` may append to the original in another thread.
    start_index, scores, _, _, finished_rows = passes[-1]
    shape = len(scores), start_index + scores.shape[1]
    all_scores = scores.new_full((*shape, scores.shape[2]), torch.nan)
    is_padding, all_ids = scores.new_zeros(shape, dtype=torch.bool), scores.new_full(shape, -1, dtype=torch.long)
    indices = torch.arange(shape[1], device=scores.device)
    for forward_pass in passes:
        columns = slice(forward_pass.start_index, forward_pass.start_index + forward_pass.scores.shape[1])
        token_count = len(indices[columns])  # It is smaller than the pass's if the KV cache was cropped later.
        all_scores[:, columns] = forward_pass.scores[:, :token_count]
        is_padding[:, columns] = forward_pass.is_padding[:, :token_count]
        if forward_pass.input_ids is not None:
            all_ids[:, columns] = forward_pass.input_ids[:, :token_count]
        if forward_pass.finished_rows is not None and forward_pass.finished_rows.are_padded:
            is_padding[:, columns] |= indices[columns] >= forward_pass.finished_rows.lengths.to(scores.device)[:, None]
    return _PassScores(0, all_scores, is_padding, all_ids, finished_rows)


@contextmanager
def attach_monitor(runner: ProbeRunner, layer: int, token_mask: Tensor | None = None) -> Iterator[TokenMonitor]:
    """Yield a monitor that applies the probe of `layer` to the runner's model until the context exits."""
    runner = recreate_runner(runner)
    hook_point, source, loader = get_verified_hook_point(runner, layer), runner.run, runner.loader
    selector = threshold = None
    if source.spec.is_token_pooled:
        selector = PooledTokenSelector.from_spec(source.spec, loader.tokenizer, not loader.is_encoder, token_mask)
        threshold = compute_default_threshold(source)
    monitor = TokenMonitor(source.probes.select_layers([layer]), source.probes.decoder, selector, threshold)
    with force_eager_mode(), monitor.register_hooks(runner.wrapper, hook_point):
        yield monitor

"""Hooks in `generate` that tell a monitor which forward passes and tokens belong to the returned sequences.

A forward hook cannot see the decoding mode, or that a row has finished. `generate` exposes both only to the methods of
`GenerationMixin` that `GenerationTracker` wraps.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerationMode

from probing.inference.forward_passes import ForwardPassTracker
from probing.models.hooks import replace_method
from probing.runtime.errors import ProbingError

_UNFINISHED_LENGTH = torch.iinfo(torch.long).max


class FinishedRows(NamedTuple):
    """The rows of a `generate` call that have met a stopping criterion."""

    lengths: Tensor  # [batch]: the token count at which a row finished, or `_UNFINISHED_LENGTH`.
    are_padded: bool  # True if `generate` appends padding to a finished row, which it does only with an EOS token.


class GenerationTracker:
    """The state of the `generate` call that a model is running.

    Attributes:
        is_in_callback: True inside a logits processor or stopping criterion. Its forward passes, such as the
            unconditional pass of `guidance_scale`, are not part of the returned sequences.
    """

    def __init__(self, pass_tracker: ForwardPassTracker) -> None:
        self.is_in_callback = False
        self._pass_tracker = pass_tracker
        # Only `generate` holds its criteria, so this reference is dead after it returns.
        self._criteria_reference: weakref.ref[_TrackedCriteria] | None = None

    @property
    def is_generating(self) -> bool:
        """True during a call of `generate`."""
        return self._criteria_reference is not None and self._criteria_reference() is not None

    @property
    def finished_rows(self) -> FinishedRows | None:
        """The finished rows, or None outside `generate` and before its first token."""
        criteria = self._criteria_reference() if self._criteria_reference else None
        return None if criteria is None else criteria.finished_rows

    @contextmanager
    def register_hooks(self, model: Any) -> Iterator[None]:
        """Track `model.generate` inside this context, and make it raise `ProbingError` for an unsupported mode."""
        # The probes of an encoder-decoder model read the encoder, which does not depend on decoding.
        if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:
            yield
            return
        validate_mode = model._validate_generation_mode
        get_processors, get_criteria = model._get_logits_processor, model._get_stopping_criteria

        def validate_supported_mode(mode: GenerationMode, config: GenerationConfig, *args: Any, **kwargs: Any) -> Any:
            if config.is_assistant or mode == GenerationMode.ASSISTED_GENERATION:
                raise_unsupported_mode("assisted decoding (assistant_model, prompt_lookup_num_tokens)")
            if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
                raise_unsupported_mode(f"{mode.value} (num_beams={config.num_beams})")
            return validate_mode(mode, config, *args, **kwargs)

        def get_tracked_processors(*args: Any, **kwargs: Any) -> LogitsProcessorList:
            return _TrackedProcessors(get_processors(*args, **kwargs), self)

        def get_tracked_criteria(*args: Any, **kwargs: Any) -> StoppingCriteriaList:
            criteria = _TrackedCriteria(get_criteria(*args, **kwargs), self, self._pass_tracker)
            if not self.is_in_callback:
                self._criteria_reference = weakref.ref(criteria)
            return criteria

        def reject_continuous_batching(*args: Any, **kwargs: Any) -> NoReturn:
            raise_unsupported_mode("continuous batching (generate_batch)")

        with ExitStack() as hooks:
            hooks.enter_context(replace_method(model, "_validate_generation_mode", validate_supported_mode))
            hooks.enter_context(replace_method(model, "_get_logits_processor", get_tracked_processors))
            hooks.enter_context(replace_method(model, "_get_stopping_criteria", get_tracked_criteria))
            hooks.enter_context(replace_method(model, "init_continuous_batching", reject_continuous_batching))
            yield

    @contextmanager
    def enter_callback(self) -> Iterator[None]:
        """Exclude the forward passes inside this context from the tracked sequences."""
        was_in_callback, pass_state = self.is_in_callback, self._pass_tracker.get_state()
        self.is_in_callback = True
        try:
            yield
        finally:
            self.is_in_callback = was_in_callback
            self._pass_tracker.set_state(pass_state)


def raise_unsupported_mode(mode_description: str) -> NoReturn:
    """Raise `ProbingError` for a decoding mode in which a row of a forward pass is not one returned sequence."""
    raise ProbingError(
        f"monitor does not support {mode_description}, whose forward passes do not correspond to the returned "
        "sequences. Generate outside the `with` block, then call the model on the returned token IDs inside it."
    )


class _TrackedProcessors(LogitsProcessorList):
    def __init__(self, processors: LogitsProcessorList, tracker: GenerationTracker) -> None:
        super().__init__(processors)
        self._processors, self._tracker = processors, tracker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._tracker.enter_callback():
            return self._processors(*args, **kwargs)


class _TrackedCriteria(StoppingCriteriaList):
    def __init__(
        self, criteria: StoppingCriteriaList, tracker: GenerationTracker, pass_tracker: ForwardPassTracker
    ) -> None:
        super().__init__(criteria)
        self._criteria, self._tracker, self._pass_tracker = criteria, tracker, pass_tracker
        self._has_eos_token = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.finished_rows: FinishedRows | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._tracker.enter_callback():
            is_finished = self._criteria(*args, **kwargs)
        last_pass = self._pass_tracker.current_pass
        length = last_pass.start_index + last_pass.shape[1] + 1  # The new token has not passed through the model.
        lengths = torch.where(is_finished, length, _UNFINISHED_LENGTH)
        if self.finished_rows is not None:
            lengths = lengths.minimum(self.finished_rows.lengths)
        self.finished_rows = FinishedRows(lengths, self._has_eos_token)
        return is_finished

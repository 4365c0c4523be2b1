"""Context managers that edit the hidden states of a model that the caller runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from types import TracebackType

from torch import Tensor

from probing.inference.forward_passes import ForwardPassTracker
from probing.inference.runner import ProbeRunner
from probing.interventions.edits import HiddenStateEdit
from probing.models.hooks import HookPoint
from probing.models.loading.loader import ModelLoader
from probing.models.sites import find_hook_points
from probing.models.wrapper import force_eager_mode
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.errors import ProbingError


class ReusableContext[T]:
    """A context manager that calls `create_context` on every entry, so that it can be stored and entered repeatedly."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[T]]) -> None:
        self._create_context = create_context
        self._active_contexts: list[AbstractContextManager[T]] = []

    def __enter__(self) -> T:
        context = self._create_context()
        value = context.__enter__()
        self._active_contexts.append(context)
        return value

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._active_contexts.pop().__exit__(error_type, error, traceback)


@contextmanager
def apply_edit(
    runner: ProbeRunner, layer: int, edit: HiddenStateEdit, skips_attention_sink: bool = False
) -> Iterator[None]:
    """Apply `edit` at the run's site in `layer` during every forward pass inside the context.

    Every token is edited, except, with `skips_attention_sink`, the first token of each sequence in a decoder.
    """
    runner = recreate_runner(runner)
    hook_point = get_verified_hook_point(runner, layer)
    if hook_point.subtrahend:
        raise ProbingError(
            f"site={runner.run.spec.site} cannot be edited in this model, because it is computed as the difference "
            "between two hook points. Train the probes with site=block_output."
        )
    with force_eager_mode(), ExitStack() as hooks:
        if skips_attention_sink and not runner.loader.is_encoder:
            pass_tracker = ForwardPassTracker(runner.wrapper)
            hooks.enter_context(pass_tracker.register_hooks())
            edit = _exclude_first_tokens(edit, pass_tracker)
        # The edit runs first, so that the caller's hooks and `output_hidden_states` receive the edited hidden states.
        hooks.enter_context(runner.wrapper.register_editor(hook_point, edit, before_other_hooks=True))
        yield


def _exclude_first_tokens(edit: HiddenStateEdit, pass_tracker: ForwardPassTracker) -> HiddenStateEdit:
    def edit_later_tokens(hidden_states: Tensor) -> Tensor:
        is_first_token = pass_tracker.current_pass.compute_first_token_mask().to(hidden_states.device)
        return hidden_states.where(is_first_token.reshape(*hidden_states.shape[:-1], 1), edit(hidden_states))

    return edit_later_tokens


def recreate_runner(runner: ProbeRunner) -> ProbeRunner:
    """Return a runner on the same loaded model without the cached fingerprint, which is stale if the model changed."""
    return replace(runner, loader=ModelLoader(runner.config, runner.wrapper.model, runner.loader.tokenizer))


@use_full_precision()
def get_verified_hook_point(runner: ProbeRunner, layer: int) -> HookPoint:
    """Check that the runner's model matches the probes, and return the hook point of the run's site in `layer`."""
    runner.check_model(None, layer)
    return find_hook_points(runner.wrapper, runner.run.spec.site, [layer])[0]

"""Forward hooks that read or edit the hidden states of a module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class HookPoint(NamedTuple):
    """The output or the input of a module, as a source of hidden states.

    If `subtrahend` is set, `ModelWrapper.run_with_hooks` subtracts the hidden states at that earlier hook point.
    Readers and editors receive `padding` additional zero features, which give layers of different sizes one shape.
    """

    module: nn.Module
    reads_input: bool = False
    subtrahend: "HookPoint | None" = None
    padding: int = 0

    def add_padding(self, feature_count: int) -> "HookPoint":
        """Return this hook point with `feature_count` further zero features."""
        subtrahend = self.subtrahend and self.subtrahend.add_padding(feature_count)
        return self._replace(subtrahend=subtrahend, padding=self.padding + feature_count)

    def register_reader(self, callback: Callable[[Tensor], None], before_other_hooks: bool = False) -> RemovableHandle:
        """Register a hook that passes the hidden states to `callback`. `before_other_hooks` applies only to outputs."""

        def read_first_tensor(value: Tensor | Sequence[Tensor]) -> None:
            callback(self._pad_features(value if isinstance(value, Tensor) else value[0]))

        if self.reads_input:
            return self.module.register_forward_pre_hook(
                lambda _, args, kwargs: read_first_tensor((*args, *kwargs.values())), with_kwargs=True
            )
        return self.module.register_forward_hook(
            lambda _, args, output: read_first_tensor(output), prepend=before_other_hooks
        )

    def register_editor(self, edit: Callable[[Tensor], Tensor], before_other_hooks: bool = False) -> RemovableHandle:
        """Register a hook that replaces the hidden states with `edit(hidden_states)`."""

        def edit_tensor(hidden_states: Tensor) -> Tensor:
            edited = edit(self._pad_features(hidden_states))
            return edited[..., : -self.padding] if self.padding else edited

        def edit_first_tensor(value: Any) -> Any:
            if isinstance(value, Tensor):
                return edit_tensor(value)
            return getattr(value, "_make", type(value))([edit_tensor(value[0]), *value[1:]])

        def edit_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if args:
                return edit_first_tensor(args), kwargs
            return args, dict(zip(kwargs, edit_first_tensor(tuple(kwargs.values()))))

        if self.reads_input:
            return self.module.register_forward_pre_hook(edit_input, with_kwargs=True, prepend=before_other_hooks)
        return self.module.register_forward_hook(
            lambda _, args, output: edit_first_tensor(output), prepend=before_other_hooks
        )

    def _pad_features(self, hidden_states: Tensor) -> Tensor:
        return nn.functional.pad(hidden_states, (0, self.padding)) if self.padding else hidden_states


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Call `forward` in place of the module's own method inside this context. The module's hooks still run."""
    return replace_method(module, "forward", forward)


@contextmanager
def replace_method(instance: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Call `function` in place of the method `name` of `instance` inside this context."""
    previous = vars(instance).get(name)
    vars(instance)[name] = function
    try:
        yield
    finally:
        del vars(instance)[name]
        if previous is not None:
            vars(instance)[name] = previous

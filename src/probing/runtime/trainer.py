"""A factory for Lightning Trainers that write no files and print only a progress bar, and utilities for DDP."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from rich.progress import Progress
from torch.utils.data import DataLoader

from probing.runtime.console import console, suppress_library_logs
from probing.runtime.errors import ProbingError


class _ProgressBarCallback(Callback):
    """A progress bar on standard error. Lightning's uses standard output, where `probing-apply` writes its CSV."""

    def __init__(self) -> None:
        self.progress = Progress(console=console, transient=True, redirect_stdout=False)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_task(trainer, str(pl_module.activity), trainer.num_predict_batches[0])

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self._start_task(trainer, "Fitting probes", trainer.num_training_batches)

    def on_predict_batch_end(self, *_: object, **__: object) -> None:
        self.progress.advance(self.task_id)

    def on_train_batch_end(self, *_: object) -> None:
        self.progress.advance(self.task_id)

    def _start_task(self, trainer: Trainer, description: str, step_count: float) -> None:
        self.task_id = self.progress.add_task(description, total=step_count if step_count > 1 else None)
        if trainer.is_global_zero and (console.is_terminal or console.is_jupyter):
            self.progress.start()


class _RestoreSigtermCallback(Callback):
    """A callback that restores the SIGTERM handler that Lightning replaces.

    With Lightning's handler, `Trainer.predict` continues after SIGTERM, and `Trainer.fit` exits with status 0.
    """

    def __init__(self) -> None:
        self.original_handler = signal.getsignal(signal.SIGTERM)

    def on_predict_start(self, *_: object) -> None:
        _restore_signal_handler(signal.SIGTERM, self.original_handler)

    def on_train_start(self, *_: object) -> None:
        self.on_predict_start()


def _restore_signal_handler(signal_number: int, handler: Callable[..., object] | int | None) -> None:
    """Install `handler`, which is None if it was not installed from Python. Only the main thread can set handlers."""
    if threading.current_thread() is threading.main_thread() and handler is not None:
        signal.signal(signal_number, handler)


def create_index_loader(indices: range) -> DataLoader[int]:
    """Return a DataLoader that yields one of `indices` per step.

    It has a separate generator, because drawing its seed from the global generator would change the caller's RNG state.
    """
    return DataLoader(indices, batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]


def is_nonzero_rank(device_count: int) -> bool:
    """Return whether this process is a DDP rank other than 0, which Lightning starts by rerunning the command."""
    return device_count > 1 and int(os.environ.get("LOCAL_RANK", 0)) > 0


def broadcast_from_rank_zero(values: list[int], device_count: int) -> list[int]:
    """Wait for rank 0 and return its `values`. Without an initialized process group, return the local `values`."""
    objects = [values]
    if device_count > 1 and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(objects)
    return objects[0]


@contextmanager
def create_trainer(
    device: torch.device, device_count: int = 1, callbacks: Sequence[Callback] = ()
) -> Iterator[Trainer]:
    """Yield a Trainer that runs on `device`, or with DDP on `device_count` devices of the same type."""
    if device.type == "cuda" and device_count > torch.cuda.device_count():
        raise ProbingError(
            f"trainer.devices={device_count} exceeds the number of visible GPUs, {torch.cuda.device_count()}. "
            "Lower trainer.devices."
        )
    progress_bar, sigint_handler = _ProgressBarCallback(), signal.getsignal(signal.SIGINT)
    # Under Slurm, Lightning resumes from any hpc_ckpt file in `default_root_dir`, by default the working directory.
    # `Trainer.fit` also enables gradients, and does not restore the caller's grad mode.
    with (
        suppress_library_logs(),
        TemporaryDirectory() as empty_directory,
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" and device_count == 1 else device_count,
            strategy="ddp" if device_count > 1 else "auto",
            # Under Slurm, each job of a sweep is an independent run, not a rank of a distributed run.
            plugins=[LightningEnvironment()],
            callbacks=[_RestoreSigtermCallback(), progress_bar, *callbacks],
            default_root_dir=empty_directory,
            max_epochs=1,
            use_distributed_sampler=False,  # each rank plans its own steps
            inference_mode=False,  # Inference tensors that a model caches would break its later training.
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        try:
            yield trainer
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # SystemExit would terminate a notebook's kernel.
                raise error.__context__ from None
            raise
        finally:
            # Lightning ignores SIGINT after an interrupt, and restores the handler only if its setup had finished.
            _restore_signal_handler(signal.SIGINT, sigint_handler)
            progress_bar.progress.live.stop()

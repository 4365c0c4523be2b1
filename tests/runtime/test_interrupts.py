"""The SIGINT handler survives an interrupt at any stage of a Trainer."""

import signal

import pytest
import torch
from lightning import LightningModule

from probing.runtime.trainer import create_index_loader, create_trainer


@pytest.mark.parametrize("hook_name", ["setup", "configure_model", "predict_step"])
def test_sigint_handler_is_restored_after_interrupt(hook_name):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    attributes = {"activity": "Testing", "predict_step": raise_interrupt, hook_name: raise_interrupt}
    module = type("InterruptedModule", (LightningModule,), attributes)()
    previous_handler = signal.signal(signal.SIGINT, raise_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), create_trainer(torch.device("cpu")) as trainer:
            trainer.predict(module, create_index_loader(range(1)))
        assert signal.getsignal(signal.SIGINT) is raise_interrupt
    finally:
        signal.signal(signal.SIGINT, previous_handler)

"""The classes of the concept-erasure package, which is the reference implementation of LEACE."""

from unittest.mock import patch

import torch

# The package applies `torch.jit.script`, which torch has removed, to a function that LEACE does not use.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from concept_erasure import LeaceEraser, LeaceFitter

__all__ = ["LeaceEraser", "LeaceFitter"]

"""K-FAC for PyTorch. It shares the maths of `acktr.curvature`, and never loads TensorFlow.

Read it in this order:

    optimizer    `KFAC`, which the user calls
    hooks        notes each call of a module on the autograd graph, and finds the notes again
    passes       the vectors that are back-propagated from the predictions
    readers      a module's inputs a and back-propagated vectors g; `replays` for the fused modules
    structure    which parameters share a block
    collector    joins those four into what a batch did at each layer
"""

import importlib.util

from acktr.errors import missing_extra

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(str(missing_extra("acktr.torch", "torch")), name="torch")

from acktr.torch.optimizer import KFAC

__all__ = ["KFAC"]

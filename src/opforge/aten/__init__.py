"""`accelerate()`: stock aten operators, served by our kernels.

Most take-overs are declared in `ops`, beside the operator that serves them. This package declares
those that need more than a short body: attention, recurrent layers and `nll_loss_backward`.
"""

from . import _attention, _recurrent, _zeros
from ._switch import accelerate, restore

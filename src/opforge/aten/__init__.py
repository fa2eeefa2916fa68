"""`accelerate()`: stock aten operators, served by our kernels.

Most take-overs are declared in `ops`, beside the operator that serves them. Those here take more.
"""

from . import _attention, _recurrent, _zeros
from ._switch import accelerate, restore

"""The formulas in plain PyTorch, for any device and dtype. They define what a back end does.

Arguments have been checked, and `dim` is not negative. Results are contiguous, rounded once, and
share memory with nothing. All of it is differentiable, which is where second derivatives come from.
"""

from .activations import *
from .attention import *
from .batch_norm import *
from .convolution import *
from .cross_entropy import *
from .dropout import *
from .embedding import *
from .experts import *
from .grouped import *
from .layer_norm import *
from .linear import *
from .log_softmax import *
from .pooling import *
from .precision import *
from .quantised import *
from .quantised_experts import *
from .rnn import *
from .rotary import *
from .sampling import *
from .softmax import *

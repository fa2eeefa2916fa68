"""The SIMD back end. Each function plans what its namesake in the reference computes."""

from typing import TYPE_CHECKING

from .attention.cache_rows import *
from .attention.decoding import *
from .attention.launches import *
from .conv.batch_norm import *
from .conv.group_norm import *
from .conv.plans import *
from .conv.pooling import *
from .conv.quantised import *
from .copies import *
from .gemm.grouped import *
from .gemm.linear import *
from .gemm.plans import *
from .gemm.prepacked import *
from .generated.loops import *
from .pointwise.activations import *
from .pointwise.dropout import *
from .pointwise.masks import *
from .pointwise.rotary import *
from .quantised.backward import *
from .quantised.encoding import *
from .quantised.experts import *
from .quantised.linear import *
from .quantised.rows import *
from .quantised.statistics import *
from .rnn.layers import *
from .rows.cross_entropy import *
from .rows.embedding import *
from .rows.experts import *
from .rows.layer_norm import *
from .rows.log_softmax import *
from .rows.repeats import *
from .rows.sampling import *
from .rows.softmax import *
from .rows.sums import *
from .scatter import *
from .tuning import *

if TYPE_CHECKING:
    from .. import CpuBackend, cpu

    _conforms: CpuBackend = cpu

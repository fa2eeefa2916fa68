"""A small staged language for vector kernels. It knows no operator; see docs/architecture.md."""

from ..runtime.plans import Split
from ..runtime.threads import max_barrier_threads, max_threads
from .cache import describe_cache
from .control import Span, blocks, either, largest_fit, loop, repeat_while, vectors, when
from .elementwise import (
    finish_streaming,
    in_any_order,
    is_deinterleaved,
    pipelined,
    streamed_ranges,
    streamed_vectors,
)
from .executor import Executable, StepList, bind, may_open_regions, region_threads
from .functions import kernel, provide, routine
from .lanes import (
    Combine,
    any_lane,
    combine_all,
    concatenate,
    fold,
    fold_each,
    four_sums,
    pack_bits,
    split,
    transpose_groups,
)
from .lookups import look_up_bytes
from .maths import (
    Count,
    ceil_div,
    exp,
    exp_nonpositive,
    fma,
    log,
    magnitude,
    maximum,
    minimum,
    nearest,
    normal_cdf,
    normal_pdf,
    sigmoid,
    sqrt,
    tanh,
)
from .pointers import CACHE_LINE, Pointer
from .signatures import Address
from .stubs import returning_pair
from .targets import (
    TARGETS,
    Target,
    adopt_tuning,
    host_targets,
    host_tuning,
    target,
    targets_of,
    use_target,
)
from .teams import Barrier, Team, publish, wait_until
from .trigonometry import cos, sin
from .values import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    Float,
    Int,
    Operand,
    Value,
    Variable,
    constant,
    opaque,
    shuffle,
    unify,
    where,
    zeros,
)

"""The built-in profiles, and the choice among them.

`BLANK` holds what we assume of any CPU. Each family replaces the parts that were measured on it.
A file in `profiles/` is one that `opforge tune` wrote on such a CPU. The tables in this module are
from sweeps by `opforge bench`, on CPUs where that command has not run.
"""

from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from . import stored_profiles
from .cpu_profile import STANDING_TABLES, Gain, Profile, Standing, Thresholds, Tuning, standing_of

# A deeper block loads and stores the sums less often, but is narrower, so the left operand is
# fetched more often. On Zen 3, a KC of 256 is 2 to 4% slower than 128. On Sapphire Rapids, whose
# tile is four times as large, 128 is 5% slower than 384.
_NARROW_VECTORS = Tuning(
    fast_kinds={},
    avoided=(),
    kc=128,
    int16_kc=256,
    l2_eighths=4,
    int16_rows=256,  # Zen 3 breaks even at 64. Intel's floats are faster, so the margin is wide.
    int16_side=128,
    int16_attention=False,
    streams=False,
    work_per_thread=1 << 16,  # about 1 us
    wake_work=1 << 19,
)

# Without VNNI, int16 takes two instructions, which gain only on a core with two multipliers and a
# third unit to add. Haswell, Broadwell and Zen 1 and 2 have one multiplier, and Intel has only two
# units for 512 bits. Intel's bfloat16 dot product does no more in a cycle than its two FMA units.
_AVX2 = _NARROW_VECTORS._replace(fast_kinds={"int16": ("avxvnni",)})
_AVX2_WITH_TWO_MULTIPLIERS = _AVX2._replace(fast_kinds={"int16": ()})
_AVX512 = _NARROW_VECTORS._replace(fast_kinds={"int16": ("avx512vnni",)}, kc=384, int16_kc=384)
_TUNINGS = {
    "avx512": _AVX512,
    "avx2": _AVX2,
    "avx2 on skylake": _AVX2_WITH_TWO_MULTIPLIERS,
    "neon": _NARROW_VECTORS,
    # Apple's cores issue `smmla` at half the rate of `sdot`, so it would only add its shuffles.
    "neon on apple": _NARROW_VECTORS._replace(avoided=("smmla",)),
    "generic": _NARROW_VECTORS,
}
_ZEN_TUNINGS = _TUNINGS | {
    "avx512": _AVX512._replace(
        fast_kinds={"bf16": ("avx512bf16",), "int16": ("avx512vnni",)},
        int16_rows=64,
        int16_side=32,
        int16_attention=True,
    ),
    "avx2 on znver3": _AVX2_WITH_TWO_MULTIPLIERS,
    "avx2 on znver5": _AVX2._replace(int16_rows=64, int16_side=32, int16_attention=True),
}

_GAINS = {
    "gelu": Gain(0.23, 450),  # PyTorch calls oneDNN
    "gelu_backward": Gain(0.46, 450),
    "silu": Gain(0.11),
    "tanh": Gain(0.1),
    "softmax": Gain(0.23),
    "softmax_backward": Gain(0.0036),
    "layer_norm": Gain(0.057, 470),
    "rms_norm": Gain(1.84, 450),
    "batch_norm": Gain(0.03),
    "cross_entropy": Gain(0.115),  # beside PyTorch's two operators, of which one is our log-softmax
    "dropout": Gain(3.7),
    "dropout_backward": Gain(1.0),
    "fresh_pages": Gain(0.0036),  # malloc maps them for each large tensor, or soon does
    "plain_attention": Gain(1.84),  # for a score
    "fused_attention": Gain(0.0018, 470),  # this and the rest are for a multiply-add
    "product": Gain(0.00045),
    "skinny_product": Gain(0.0072),
    "16_bit_product": Gain(0.057),
    "convolution": Gain(0.005),
}

_THRESHOLDS = Thresholds(
    # F(2 x 2) is level with oneDNN at 16 channels, and 1.2 to 1.4 times as fast at 24 (Zen 1).
    winograd_channels=24,
    # With its backward pass, a cell of ours takes 50 to 150 us longer to reach than PyTorch's.
    training_step_work=1 << 25,
    # Our call takes about as long as ten of PyTorch's own steps.
    packed_lstm_steps=10,
    packed_lstm_work=1 << 23,
    # A recurrent layer gains by its fused steps, until their products outweigh that. A step of
    # PyTorch's costs 12 us and more beside them, which is our time for 2^19 multiply-adds. Up to
    # 2^24 we are 1.25 times as fast or more when the two products are equally fast (Zen 3).
    step_work_beside_faster=1 << 19,
    step_work_beside_unmeasured=1 << 24,
)
# Vectors of twice the width are taken to need twice the channels.
_AVX512_THRESHOLDS = _THRESHOLDS._replace(winograd_channels=48)

_PRODUCTS_ANYWHERE: dict[str, Standing] = {
    "int16": "faster",
    "brief linear": "faster",  # `addmm` spends its time on the bias and on reaching the BLAS
    "widened": "faster",  # PyTorch has only slow code for 16 bits without their instructions
    "small widened": "too small",
    # With the bfloat16 dot product, oneDNN and we run level. But oneDNN needs 15 us to start, and
    # is slow on a few rows (Zen 4).
    "brief bf16": "faster",
    "skinny bf16": "faster",
    "bf16": "no faster",
}
# Where we are no faster, we have 0.7 to 1.1 times the speed of MKL, and cannot count on more.
_FLOAT32_ON_ZEN: dict[str, Standing] = {
    "linear": "faster",
    "small linear": "too small",
    "serial linear vector": "no faster",
    "small": "too small",
    "shallow": "no faster",  # it is all stores, with too few terms to pay for setting up a tile
    "serial vector": "no faster",  # bound by memory, where we gain only by using more threads
    # Both are near the peak, and we transpose the left operand again for each block of columns.
    "large transposed": "no faster",
    "general": "faster",
}
# MKL multiplies most layouts without packing, and we have 0.6 to 1.2 times its speed. For that of a
# linear layer it packs, and PyTorch copies the bias into the result first.
_FLOAT32_ON_XEON: dict[str, Standing] = {
    **dict.fromkeys(_FLOAT32_ON_ZEN, "no faster"),
    **dict.fromkeys(["linear", "small linear", "serial linear vector"], "faster"),
}

_CONVOLUTIONS_ON_X86: dict[str, Standing] = {
    "fused": "faster",
    "narrow groups": "no faster",  # our vectors are partly empty
    "many phases": "no faster",  # each is a launch
    "widened": "faster",
    "winograd": "faster",
    "int16": "faster",
}
_DIRECT_FLOAT32_WITH_AVX2: dict[str, Standing] = {
    "long depthwise": "faster",  # oneDNN is quick on small windows, and only in two dimensions
    "depthwise": "no faster",
    "grouped": "no faster",
    "few pixels": "faster",  # oneDNN reorders the weights in every call
    "wide channels-last backward": "faster",
    "channels-last stem backward": "faster",
    "wide signal backward": "faster",  # oneDNN is slow on signals
    "wide projection backward": "faster",  # and gathers a strided input first
    "backward": "no faster",
    "large 1 x 1": "faster",
    "large channels-last stem": "faster",
    "wide channels-first": "faster",
    "forward": "no faster",
}
# Without oneDNN, PyTorch unfolds each image for a product, and takes one group at a time.
CONVOLUTIONS_WITHOUT_ONEDNN: dict[str, Standing] = {
    **dict.fromkeys([*_CONVOLUTIONS_ON_X86, *_DIRECT_FLOAT32_WITH_AVX2], "faster"),
    "many phases": "no faster",
}


def _unmeasured(classes: Mapping[str, Standing]) -> dict[str, Standing]:
    return dict.fromkeys(classes, "unmeasured")


BLANK = Profile(
    name="unmeasured CPU",
    measured_on={"gains": "the lesser of Zen 3 and Sapphire Rapids", "thresholds": "Zen 1 and 3"},
    tunings=_TUNINGS,
    gains=_GAINS,
    thresholds=_THRESHOLDS,
    products=_PRODUCTS_ANYWHERE | _unmeasured(_FLOAT32_ON_ZEN),
    convolutions=_unmeasured(_CONVOLUTIONS_ON_X86 | _DIRECT_FLOAT32_WITH_AVX2),
    recurrences={},
)
INTEL_AVX2 = BLANK._replace(
    name="Intel with AVX2",
    measured_on={**BLANK.measured_on, "tunings": "Zen 3", "convolutions": "Zen 1 and 3"},
    convolutions=_CONVOLUTIONS_ON_X86 | _DIRECT_FLOAT32_WITH_AVX2,
)
AMD_AVX2 = INTEL_AVX2._replace(
    name="AMD with AVX2",
    measured_on={**INTEL_AVX2.measured_on, "products": "Zen 3"},
    tunings=_ZEN_TUNINGS,
    products=_PRODUCTS_ANYWHERE | _FLOAT32_ON_ZEN,
)
INTEL_AVX512 = BLANK._replace(
    name="Intel with AVX-512",
    measured_on={**BLANK.measured_on, "tunings": "Sapphire Rapids", "products": "Sapphire Rapids"},
    thresholds=_AVX512_THRESHOLDS,
    products=_PRODUCTS_ANYWHERE | _FLOAT32_ON_XEON,
    convolutions=_CONVOLUTIONS_ON_X86 | _unmeasured(_DIRECT_FLOAT32_WITH_AVX2),
)
AMD_AVX512 = INTEL_AVX512._replace(
    name="AMD with AVX-512",
    measured_on={
        **BLANK.measured_on,
        "tunings": "Zen 4 and 5, and KC on Sapphire Rapids",
        "products": "Zen 3, 4 and 5",
    },
    tunings=_ZEN_TUNINGS,
    products={**AMD_AVX2.products, "large transposed": "faster"},  # by 5 to 20%
)

# Accelerate multiplies float32 on a matrix unit, which no kernel of ours can use.
_PRODUCTS_BESIDE_ACCELERATE: dict[str, Standing] = {
    **BLANK.products,
    "int16": "unmeasured",
    "brief linear": "unmeasured",
}


# A wide 1 x 1 layer is nothing but such a product, so it stays there too.
_CONVOLUTIONS_BESIDE_ACCELERATE: dict[str, Standing] = CONVOLUTIONS_WITHOUT_ONEDNN | {
    f"{kind}: channels-{layout} wide 1 x 1": "unmeasured"
    for kind in _DIRECT_FLOAT32_WITH_AVX2
    for layout in ("first", "last")
    if kind != "few pixels"
}


def _with_measurements(family: Profile, name: str, file_name: str) -> Profile:
    """Adds a file of `opforge tune` to a family. A class is ours if it won in every run."""
    measurements = stored_profiles.read(Path(__file__).with_name("profiles") / file_name)
    tables: Any = {}
    for part in STANDING_TABLES:
        runs = [standings[part] for standings in measurements.standings.values()]
        tables[part] = {
            shape_class: max((standing_of(run, shape_class) for run in runs), key="faster".__ne__)
            for shape_class in sorted(set().union(*runs))
        }
    measured_on = {**family.measured_on, **dict.fromkeys(["tunings", *STANDING_TABLES], name)}
    return measurements.tuned(family)._replace(
        name=f"AMD {name}", measured_on=measured_on, **tables
    )


def _family(vendor: str, features: Set[str]) -> Profile:
    if vendor == "AMD" and features >= {"avx512f", "avxvnni"}:
        return _with_measurements(AMD_AVX512, "Zen 5", "zen-5.json")
    if vendor and "avx512f" in features:
        return AMD_AVX512 if vendor == "AMD" else INTEL_AVX512
    if vendor and "avx2" in features:
        return AMD_AVX2 if vendor == "AMD" else INTEL_AVX2
    return BLANK


def _beside(profile: Profile, library: str, part: str, table: Mapping[str, Standing]) -> Profile:
    """Replaces a table that was measured beside a library which this PyTorch lacks."""
    if getattr(profile, part) == table:
        return profile
    measured_on = {own: cpus for own, cpus in profile.measured_on.items() if own != part}
    changes: Any = {part: table, "recurrences": {}}
    return profile._replace(name=f"{profile.name}, {library}", measured_on=measured_on, **changes)


def profile_for(vendor: str, features: Set[str], blas: str, has_onednn: bool) -> Profile:
    """Returns the profile of a CPU's family, beside the libraries that PyTorch has."""
    profile = _family(vendor, features)
    if blas == "accelerate":
        profile = _beside(profile, "with Accelerate", "products", _PRODUCTS_BESIDE_ACCELERATE)
    elif blas != "mkl":
        profile = _beside(profile, "without MKL", "products", BLANK.products)
    if not has_onednn:
        table = (
            _CONVOLUTIONS_BESIDE_ACCELERATE if blas == "accelerate" else CONVOLUTIONS_WITHOUT_ONEDNN
        )
        profile = _beside(profile, "without oneDNN", "convolutions", table)
    return profile

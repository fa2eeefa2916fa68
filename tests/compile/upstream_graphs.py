"""PyTorch's own samples of operators and modules, compiled and set beside eager mode.

Importing them changes global settings, so only `sweep.py` does, in a process of its own.
"""

import copy
import itertools
import random
import re
from functools import cache, partial
from typing import NamedTuple

import torch
from compiled import assert_elements_close, guard_pages, significant_strides, watched
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opforge.testing.tolerance import LIMITS

# Dynamo cannot trace the wrapper that seeds each random operator, so we seed around the graph.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPERATORS = {op.full_name: op for op in common_methods_invocations.op_db}
MODULES = {f"module {info.name}": info for info in module_db}
BATCH = 8  # samples in one graph
FIRST_BATCH = 2  # which is small, so that every operator has its turn early
AUTOCAST_NAMES = r"mm$|matmul|cdist|functional\.(conv|linear)"  # some that autocast changes
OWN_MASKS = {"randint"}  # how a graph draws the seeds of our dropout


class Variant(NamedTuple):
    dynamic: bool = False
    autocasts: bool = False
    trains: bool = False  # whether gradients are compared too
    is_mixed: bool = False  # whether the first input has 16 bits, as after a layer under autocast


VARIANTS = {
    "static": Variant(),
    "static autocast": Variant(autocasts=True),
    "dynamic": Variant(dynamic=True),
    "dynamic autocast": Variant(dynamic=True, autocasts=True),
}
# Only the first batch of each operator and module gets these.
EXTRA_VARIANTS = {
    "training mixed": Variant(autocasts=True, trains=True, is_mixed=True),
    "training": Variant(trains=True),
}


class Sample(NamedTuple):
    function: object  # an operator, or a module
    args: tuple
    kwargs: dict


def _operator_samples(op):
    supported = op.supported_dtypes("cpu")
    preferred = torch.float32, torch.int64, torch.complex64, *sorted(supported, key=str)
    dtype = next((each for each in preferred if each in supported), None)
    for sample in op.sample_inputs("cpu", dtype) if dtype else ():
        yield Sample(op.op, (sample.input, *sample.args), sample.kwargs)


def _module_samples(info):
    for training in (False, True) if info.train_and_eval_differ else (False,):
        for sample in info.module_inputs_func(info, "cpu", torch.float32, False, training):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            yield Sample(module, given.args, given.kwargs)


@cache
def samples_of(name):
    """Returns them shuffled, so that the first batch is a fair one."""
    torch.manual_seed(0)
    random.seed(0)
    samples = [
        *(_module_samples(MODULES[name]) if name in MODULES else _operator_samples(OPERATORS[name]))
    ]
    random.Random(0).shuffle(samples)
    return samples


def _urgency(job):
    """First batches come first, and among equals the variants that cost the least."""
    name, first, variant = job
    is_late = first > 0 or variant == "training" or ("dynamic" in variant and "Transformer" in name)
    return is_late, "static" not in variant, variant == "training", first


def jobs(count=None):
    """Returns (name, first sample, variant) for all, or for a seeded choice of `count` first ones.

    Every operator and module gets a batch before any gets its next.
    """
    names = [*OPERATORS, *MODULES]
    variants = VARIANTS | EXTRA_VARIANTS
    if count:
        rng = random.Random(0)
        cast = [name for name in names if re.search(AUTOCAST_NAMES, name)]
        labels = itertools.islice(itertools.cycle(variants), count)
        return [(rng.choice(cast if "autocast" in each else names), 0, each) for each in labels]
    every = [
        (name, first, variant)
        for variant in variants
        for name in names
        for first in (0, FIRST_BATCH, *range(BATCH, len(samples_of(name)), BATCH))
        if first < len(samples_of(name)) and (variant in VARIANTS or not first)
    ]
    return sorted(every, key=_urgency)


def _batch(job):
    name, first, _ = job
    return samples_of(name)[first : first - first % BATCH + BATCH if first else FIRST_BATCH]


def size_of(job):
    return len(_batch(job))


def _fresh(sample, variant):
    """Returns a copy that a call may change, with the dtypes and gradients of the variant."""
    floats = itertools.count()

    def copied(tensor):
        own = copy.deepcopy(tensor.detach()) if tensor.layout is torch.strided else tensor.clone()
        if own.dtype is not torch.float32:
            return own
        own = own.bfloat16() if variant.is_mixed and next(floats) == 0 else own
        return own.requires_grad_(variant.trains)

    function, *arguments = sample
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function)
    return Sample(function, *tree_map_only(torch.Tensor, copied, arguments))


def _outcomes(samples, variant, wrap=lambda function: function):
    """Returns, for each sample, its results, and then its inputs, buffers and gradients."""
    samples = [_fresh(sample, variant) for sample in samples]
    # A graph break in a loop would make Dynamo give up the whole function.
    calls = [f"f{at}(*args[{at}], **kwargs[{at}])" for at in range(len(samples))]
    functions = {f"f{at}": sample.function for at, sample in enumerate(samples)}
    run = wrap(eval(f"lambda args, kwargs: [{', '.join(calls)}]", functions))
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=variant.autocasts), torch.set_grad_enabled(variant.trains):
        results = run([each.args for each in samples], [each.kwargs for each in samples])
    modules = [each.function for each in samples if isinstance(each.function, torch.nn.Module)]
    state = [each.state_dict(keep_vars=True) for each in modules]
    inputs = _tensors([[each[1:] for each in samples], state])
    leaves = [each for each in inputs if each.requires_grad and each.is_leaf]
    live = [each for each in _tensors(results) if each.requires_grad]
    grads = ()
    if variant.trains and live and leaves:
        waves = [torch.arange(each.numel()).sin().view(each.shape).to(each.dtype) for each in live]
        grads = torch.autograd.grad(live, leaves, waves, materialize_grads=True)
    return tree_leaves(results), [*inputs, *grads]


def _tensors(nested):
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]


def _assert_agree(found, expected, limit):
    """Without a `limit`, only the dtypes and the shapes are compared."""
    for own, stock in zip(itertools.chain(*found), itertools.chain(*expected), strict=True):
        if not isinstance(stock, torch.Tensor):
            assert own == stock or (own != own and stock != stock), f"{own} is not {stock}"
            continue
        assert (own.dtype, own.shape, own.layout) == (stock.dtype, stock.shape, stock.layout), (
            "the kinds differ"
        )
        if limit and not stock.is_meta:
            own_limit = max(limit, 4 * LIMITS.get(stock.dtype, 0))
            assert_elements_close(own.to_dense(), stock.to_dense(), own_limit)


def _have_same_strides(found, expected):
    pairs = zip(_tensors(found[0]), _tensors(expected[0]), strict=True)
    return all(
        significant_strides(own) == significant_strides(stock)
        for own, stock in pairs
        if stock.layout is torch.strided
    )


class _Dispatched(TorchDispatchMode):
    """Lists the operators that run, with the dtypes of their tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, [each.dtype for each in _tensors([args, kwargs])]))
        return function(*args, **(kwargs or {}))


def _dispatched(sample, variant):
    mode = _Dispatched()

    def under_mode(function, *args):
        with mode:
            return function(*args)

    _outcomes([sample], variant, lambda function: partial(under_mode, function))
    return mode.calls


def _obstacle(sample, variant):
    """Returns why there is no point in compiling this sample, if there is none."""
    try:
        if variant.autocasts and not variant.is_mixed:
            plain = variant._replace(autocasts=False)
            if _dispatched(sample, variant) == _dispatched(sample, plain):
                return "autocast changes nothing"
        else:
            _outcomes([sample], variant)
    except Exception:
        return "eager fails"
    return None


def _compare(name, samples, variant, backend):
    """Raises unless the back end gives eager's outcomes. Returns how it did."""
    torch.compiler.reset()
    wrap = partial(torch.compile, backend=backend, dynamic=variant.dynamic)
    expected = _outcomes(samples, variant)
    with guard_pages(), watched() as ran:
        found = _outcomes(samples, variant, wrap)
    limit = 4 * LIMITS[torch.bfloat16 if variant.autocasts else torch.float32]
    is_undefined = name in OPERATORS and (
        OPERATORS[name].has_nondeterministic_output or "empty" in name
    )
    has_own_masks = any(
        "dropout" in step or "attention" in step for step in ran.steps
    ) and OWN_MASKS & {*ran.operators}
    _assert_agree(found, expected, None if is_undefined or has_own_masks else limit)
    if not _have_same_strides(found, expected):
        return "passed, with other strides"
    if ran.refusals:
        return f"passed, on PyTorch: {ran.refusals[0]}"
    return "passed, with our kernels" if ran.steps else "passed, without our kernels"


def _verdicts(name, samples, variant):
    """Halves a batch that fails, until it has found the samples that do."""
    try:
        return [_compare(name, samples, variant, "opforge")] * len(samples)
    except Exception as error:
        fault = f"FAILED: {type(error).__name__}: {str(error)[:400]}"
    if len(samples) > 1:
        middle = len(samples) // 2
        return _verdicts(name, samples[:middle], variant) + _verdicts(
            name, samples[middle:], variant
        )
    try:
        _compare(name, samples, variant, "aot_eager")
    except Exception:
        return ["aot_eager fails too"]
    return [fault]


def check(job):
    """Returns a verdict for each sample of the batch."""
    name, _, label = job
    variant = (VARIANTS | EXTRA_VARIANTS)[label]
    samples = _batch(job)
    obstacles = [_obstacle(sample, variant) for sample in samples]
    runnable = [sample for sample, obstacle in zip(samples, obstacles, strict=True) if not obstacle]
    verdicts = iter(_verdicts(name, runnable, variant) if runnable else ())
    return [obstacle or next(verdicts) for obstacle in obstacles]

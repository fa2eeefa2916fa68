"""Placement, operators, streams, generators, memory, mixed precision and options."""

import copy
import io
import pickle
import re
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from helpers import assert_close, ran
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import opforge
from opforge import native
from opforge.npu.kernels import _autocast

npu = torch.npu
MIXED = "Expected all tensors to be on the same device, but found at least two devices,"


@pytest.mark.parametrize("device", [None, 1, "npu", "npu:1", torch.device("npu", 1)])
def test_moves_copy_and_are_differentiable(device):
    x = torch.arange(3.0, requires_grad=True)
    moved = x.npu(device)
    assert moved.device == torch.device("npu", int(device not in (None, "npu")))
    assert moved.is_npu and not x.is_npu and type(moved) is torch.Tensor
    assert moved.npu(device) is moved and moved.data_ptr() != x.data_ptr()
    (moved * moved).cpu().sum().backward()
    assert x.grad.tolist() == [0, 2, 4]


def test_convolutions_run_on_our_kernels():
    layers = torch.nn.Sequential(torch.nn.Conv2d(32, 48, 3), torch.nn.BatchNorm2d(48))
    x = torch.randn(4, 32, 30, 30)
    expected = torch.autograd.grad(layers(x).sin().sum(), layers[0].weight)[0]
    with opforge.explain() as calls:
        found = torch.autograd.grad(layers.npu()(x.npu()).sin().sum(), layers[0].weight)[0]
    ours = {call.op for call in calls if call.backend == "cpu"}
    assert {"convolution", "convolution_backward"} <= ours
    assert "native_batch_norm" in ours or not native.IS_SUPPORTED  # or else it is too small
    assert (found.cpu() - expected).norm() < 1e-4 * expected.norm()


def test_devices():
    assert torch_npu.npu is npu and npu.is_available() and npu.device_count() == 2
    with npu.device(1):
        with npu.device_of(torch.ones(1)):
            assert npu.current_device() == torch.accelerator.current_device_index() == 1
        thread = threading.Thread(target=npu.set_device, args=[0])
        thread.start()
        thread.join()
        assert npu.current_device() == 1
    assert npu.current_device() == 0
    assert npu.can_device_access_peer(0, 1) and not npu.can_device_access_peer(1, 1)
    assert npu.get_device_name().startswith("Ascend910B")
    assert npu.get_device_properties(1).total_memory == npu.mem_get_info()[1]
    with pytest.raises(AssertionError, match="Invalid device id"):
        npu.get_device_name(2)
    for attempt in lambda: npu.set_device(2), lambda: torch.ones(1).to("npu:2"):
        with pytest.raises(RuntimeError, match="Invalid device id 2"):
            attempt()
    with pytest.raises(ValueError, match="Expected an npu device"):
        npu.synchronize("cpu")


def test_capability(monkeypatch):
    assert npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "9.0")
    assert npu.get_device_capability() == (9, 0)


def test_accelerator():
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.get_device_module() is npu
    with torch.accelerator.device_index(1):
        kept = torch.ones(1024, device="npu")
        torch.accelerator.synchronize()
        assert torch.accelerator.memory_allocated() == npu.memory_allocated(1) >= kept.nbytes
        assert torch.accelerator.current_stream() == npu.default_stream(1)
    torch.accelerator.empty_cache()


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
def test_mixed_devices_raise(other):
    x, y = torch.ones(2, 2).npu(), torch.ones(2, 2).to(other)
    for attempt in (
        lambda: x + y,
        lambda: y @ x,
        lambda: torch.cat([x, y]),
        lambda: y.add_(x),
        lambda: torch.neg(x, out=y),
        lambda: F.embedding(y.long(), x),
        lambda: y[x.long()],
        lambda: y[0, 0].add_(x[0, 0]),
    ):
        with pytest.raises(RuntimeError, match=f"{MIXED}|indices should be"):
            attempt()
    assert x.tolist() == y.tolist() == [[1, 1], [1, 1]]


def test_the_cpu_may_give_scalars_indices_and_copies():
    x = torch.arange(4.0).npu()
    assert (torch.tensor(2.0) * x)[torch.tensor([1, 3])].tolist() == [2, 6]
    assert x.copy_(torch.ones(4, dtype=torch.int8)).tolist() == [1] * 4


def test_views_writes_and_growth():
    x = torch.zeros(2, 3, device="npu")
    row, version = x[1], x._version
    row.view(torch.int32).fill_(0x3F800000)
    assert x.tolist() == [[0] * 3, [1] * 3] and x._version > version
    x.resize_(1000, 3)[1] += 1
    assert row.tolist() == [2] * 3
    out = torch.empty(0, device="npu")
    assert torch.cat([row, row], out=out) is out and out.tolist() == [2] * 6
    z = torch.tensor([1 + 2j]).npu()
    assert z.conj().cpu().item() == 1 - 2j and z.conj().imag.clone().item() == -2


def test_a_freed_storage_raises_and_can_come_back():
    x = torch.ones(300, device="npu")
    view, before = x[5:], npu.memory_allocated()
    x.untyped_storage().resize_(0)
    assert npu.memory_allocated() < before
    with pytest.raises(RuntimeError, match="freed"):
        view + 1
    x.untyped_storage().resize_(x.nbytes)
    x.fill_(3)
    assert npu.memory_allocated() == before
    assert view.sum().item() == 3 * 295


def test_another_librarys_cpu_operator_works():
    @torch.library.custom_op("elsewhere::double", mutates_args=(), device_types="cpu")
    def double(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(2 * x.numpy())

    assert double(torch.ones(2).npu()).npu().tolist() == [2, 2]


def _step(model, *inputs):
    outputs = [each for each in tree_leaves(model(*inputs)) if getattr(each, "grad_fn", None)]
    loss = sum(each.sin().sum() for each in outputs)
    return outputs, torch.autograd.grad(loss, list(model.parameters()))


def _packed(x):
    return pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)


@pytest.mark.parametrize(
    ("model", "shape", "prepare", "kernels"),
    [
        (lambda: nn.GRU(4, 6, 2, bidirectional=True), (5, 3, 4), None, {"gru", "gru_backward"}),
        (lambda: nn.GRU(4, 6), (5, 3, 4), _packed, {"gru", "gru_backward"}),
        (lambda: nn.GRUCell(4, 6), (3, 4), None, {"gru", "gru_backward"}),
        (lambda: nn.Linear(512, 40), (4096, 512), None, {"addmm", "mm"}),
        (
            lambda: nn.Sequential(nn.LayerNorm(512), nn.LogSoftmax(1)),
            (4096, 512),
            None,
            {"native_layer_norm_backward", "_log_softmax", "_log_softmax_backward_data"},
        ),
        (lambda: nn.LSTM(4, 6, 2), (5, 3, 4), _packed, {"lstm", "lstm_backward"}),
        (lambda: nn.Sequential(nn.BatchNorm2d(2), nn.Conv2d(2, 3, 3)), (2, 2, 6, 6), None, set()),
    ],
)
def test_layers_match_the_cpu_and_run_on_our_kernels(model, shape, prepare, kernels):
    model, x, prepare = model(), torch.randn(shape), prepare or (lambda x: x)
    expected = _step(copy.deepcopy(model).double(), prepare(x.double()))
    with opforge.explain() as calls:
        found = _step(model.npu(), prepare(x.npu()))
    assert all(each.is_npu for each in tree_leaves(found)) and kernels <= ran(calls)
    assert_close(found, expected, torch.float16)


def test_gru_infers_differentiates_twice_and_rejects_as_stock_does():
    gru, x = nn.GRU(3, 4).double(), torch.randn(2, 1, 3, dtype=torch.float64)
    expected = gru(x)
    with torch.inference_mode():
        assert_close(copy.deepcopy(gru).npu()(x.npu()), expected)
    gru.npu()
    assert torch.autograd.gradgradcheck(lambda x: gru(x)[0], x.npu().requires_grad_())
    with pytest.raises(RuntimeError, match="same device"):
        gru(x)


def test_the_encoders_fast_path_does_without_nested_tensors():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False] * 3, [False, False, True]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        found = model.npu()(x.npu(), src_key_padding_mask=padding.npu())
    assert_close(found[~padding], expected[~padding])


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimizers(options):
    def trained(device):
        weight = nn.Parameter(torch.arange(4.0, device=device))
        optimizer = torch.optim.AdamW([weight], 0.1, **options)
        for _ in range(3):
            weight.sin().sum().backward()
            optimizer.step()
        return weight

    assert_close(trained("npu"), trained("cpu"))


def test_transforms_and_compile():
    def function(x):
        return F.layer_norm(x, [3]).sin().sum()

    x = torch.randn(2, 3)
    per_row = torch.func.vmap(torch.func.grad(function))
    assert_close(per_row(x.npu()), per_row(x), torch.float16)
    leaf = x.npu().requires_grad_()
    torch.compile(function, fullgraph=True)(leaf).backward()
    assert_close(leaf.grad, per_row(x), torch.float16)


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell, nn.LSTM])
def test_recurrent_layers_under_torch_func(kind):
    layer, x = kind(3, 3), torch.randn(2, 3)
    gradient = torch.func.grad(lambda x: layer(x)[0].sum())
    expected = gradient(x)
    layer.npu()
    assert_close(gradient(x.npu()), expected)


def test_streams_nest_and_restore():
    first, second, default = npu.Stream(), npu.Stream(1, priority=-1), npu.current_stream()
    assert len({first, second, default, npu.default_stream()}) == 3
    with npu.stream(first):
        with npu.stream(None):
            assert npu.current_stream() == first
        with second:
            assert (npu.current_device(), npu.current_stream()) == (1, second)
        assert (npu.current_device(), npu.current_stream()) == (0, first)
        torch.ones(1).npu().record_stream(first)
    assert (npu.current_stream(), npu.current_stream(1)) == (default, npu.default_stream(1))
    default.wait_stream(first)
    default.wait_event(first.record_event())
    assert first.query() is True


def test_events():
    start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.elapsed_time(end)
    assert [start.record(), end.record(), end.wait(), end.synchronize()] == [None] * 4
    assert end.query() is True and start.elapsed_time(end) > 0
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(npu.Event())


DRAWS = [
    lambda: torch.randn(5, device="npu"),
    lambda: torch.randperm(50, device="npu"),
    lambda: torch.rand_like(torch.empty(5, device="npu")),
    lambda: torch.multinomial(torch.ones(50, device="npu"), 9),
    lambda: torch.poisson(torch.full([50], 4.0, device="npu")),
    lambda: F.dropout(torch.ones(50, device="npu")),
    lambda: F.dropout(torch.ones(9, 9, device="npu").t()),
    lambda: F.rrelu(-torch.ones(5, device="npu"), training=True),
    lambda: torch_npu.npu_dropout_with_add_softmax(*torch.ones(2, 50).npu(), 1, 0.5, -1)[0],
]


@pytest.mark.parametrize("draw", DRAWS)
def test_each_device_has_its_own_generator(draw):
    torch.manual_seed(7)
    states, on_cpu, first = npu.get_rng_state_all(), torch.get_rng_state(), draw()
    assert npu.initial_seed() == 7 and not torch.equal(first, draw())
    assert torch.equal(on_cpu, torch.get_rng_state()) and torch.equal(
        states[1], npu.get_rng_state(1)
    )
    npu.set_rng_state_all(states)
    assert torch.equal(first, draw())
    npu.manual_seed(7)
    assert torch.equal(first, draw())


def test_generator_objects():
    generator = torch.Generator("npu").manual_seed(1)
    twin = pickle.loads(pickle.dumps(generator))
    assert generator.device == twin.device == torch.device("npu:0")
    assert isinstance(generator, torch.Generator) and isinstance(
        torch.default_generator, torch.Generator
    )
    assert torch.equal(*(torch.rand(3, device="npu", generator=each) for each in (generator, twin)))
    with pytest.raises(RuntimeError, match="'npu' device type for generator"):
        torch.rand(3, device="npu", generator=torch.Generator())


def test_memory_is_counted_by_storage_and_device():
    npu.empty_cache()
    npu.reset_peak_memory_stats()
    before, elsewhere = npu.memory_allocated(), npu.memory_allocated(1)
    x = torch.zeros(1000, device="npu")
    view = (x + 1)[3:]
    assert npu.memory_allocated() == before + 8192 and npu.memory_allocated(1) == elsewhere
    assert {x.data_ptr()} <= {segment["address"] for segment in npu.memory_snapshot()}
    del x, view
    assert npu.memory_stats()["allocated_bytes.all.current"] == before
    assert npu.max_memory_allocated() == npu.memory_reserved() == before + 8192
    assert npu.empty_cache() is None and npu.memory_reserved() == before
    assert npu.reset_peak_memory_stats() is None and npu.max_memory_reserved() == before
    assert "allocated_bytes" in npu.memory_summary()


def test_out_of_memory_changes_nothing():
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.zeros(1 << 50, device="npu")
    x = torch.ones(1 << 18, device="npu")
    before = npu.memory_allocated()
    npu.set_per_process_memory_fraction((before + x.nbytes // 2) / npu.mem_get_info()[1])
    for attempt in (
        lambda: x + 1,
        lambda: torch.ones(1 << 18).npu(),
        lambda: x.resize_(1 << 19),
        lambda: x.untyped_storage().resize_(1 << 22),
        lambda: torch.neg(x, out=x[:0].clone()),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            attempt()
        assert npu.memory_allocated() == before == npu.memory_stats()["active_bytes.all.current"]
        assert x.untyped_storage().nbytes() == x.nbytes == 4 * x.sum().item() == 1 << 20
    with pytest.raises(ValueError, match="fraction"):
        npu.set_per_process_memory_fraction(1.5)


def test_autocast_follows_cudas_lists():
    on_cuda = set(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    differing = on_cuda ^ dict(_autocast.rules()).keys()
    left_out = "cudnn|miopen|flash|upsample|rms_norm|vecdot|vdot"
    of_other_versions = "[dD]imname|names_|matrix_sqrth"
    assert not [it for it in differing if not re.search(f"{left_out}|{of_other_versions}", it)]
    x, gru = torch.ones(2, 2).npu(), nn.GRU(2, 2).npu()
    with npu.amp.autocast():
        half = F.linear(x, x)
        assert half.dtype is nn.GRUCell(2, 2).npu()(x).dtype is torch.float16
        for kept in (
            F.rms_norm(half, [2]),
            F.interpolate(half[None], 4),
            half.softmax(0, half.dtype),
        ):
            assert kept.dtype is torch.float16
        assert torch.linalg.vecdot(x, x).dtype is torch.float32
        for wide in (
            F.layer_norm(half, [2]),
            half.softmax(0),
            half.sum(),
            torch.addcmul(half, half, x),
        ):
            assert wide.dtype is torch.float32
        assert torch_npu.npu_linear(x, x).dtype is gru(x)[0].dtype is torch.float32
        assert (x.cpu() @ x.cpu()).dtype is torch.float32
        assert_close(gru(half)[0], gru(half.float())[0], torch.bfloat16)
    with torch.autocast("npu", torch.bfloat16), torch.autocast("cpu"):
        assert (x @ x).dtype is torch.bfloat16
    with torch.autocast("cpu"):
        assert (x @ x).dtype is F.conv1d(x[None], x[..., None]).dtype is torch.float32


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("dynamic", "expected"), [(True, [0.5, 0.5, 4]), (False, [-torch.inf, 0, 8])]
)
def test_an_overflow_stops_every_optimizer_of_a_dynamic_scaler(dynamic, expected, fused):
    weights = [nn.Parameter(torch.ones(1, device="npu")) for _ in range(2)]
    optimizers = [torch.optim.SGD([each], 0.5, fused=fused) for each in weights]
    scaler = npu.amp.GradScaler(dynamic=not dynamic)
    scaler.load_state_dict(npu.amp.GradScaler(8.0, 2.0, 0.5, 9, dynamic).state_dict())
    for factor in torch.inf, 1:
        scaler.scale((weights[0] * factor + weights[1]).sum()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    assert [*map(torch.Tensor.item, weights), scaler.get_scale()] == expected


def test_options():
    assert (npu.matmul.allow_hf32, npu.conv.allow_hf32) == (False, True)
    npu.matmul.allow_hf32 = True
    npu.set_compile_mode(jit_compile=True)
    npu.use_compatible_impl(True)
    assert npu.matmul.allow_hf32 and npu.are_compatible_impl_enabled()
    assert not npu.is_jit_compile_false()
    with pytest.raises(TypeError, match="option must be a dict"):
        npu.set_option("MM_BMM_ND_ENABLE")
    with pytest.raises(ValueError, match="jitCompile"):
        npu.set_option({"MM_BMM_ND_ENABLE": "disable", "jitCompile": "maybe"})
    assert npu.get_mm_bmm_format_nd()


def test_old_tensor_types():
    x = npu.LongTensor([1, 2])
    assert x.is_npu and x.tolist() == [1, 2] and npu.HalfTensor(2, 3).shape == (2, 3)
    assert isinstance(x, npu.LongTensor) and not isinstance(x.cpu(), npu.LongTensor)
    assert x.cpu().type(npu.FloatTensor).type() == "torch.npu.FloatTensor"


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize(("where", "device"), [(None, "npu:1"), ("npu", "npu:0"), ("cpu", "cpu")])
def test_save_and_load(as_zip, where, device):
    x, file = torch.arange(6.0, device="npu:1"), io.BytesIO()
    torch.save([x, x[2:]], file, _use_new_zipfile_serialization=as_zip)
    whole, part = torch.load(io.BytesIO(file.getvalue()), where, weights_only=as_zip)
    whole += 1
    assert part.device == torch.device(device) and part.tolist() == [3, 4, 5, 6]


def test_pinning():
    x = torch.arange(4.0)
    assert x.pin_memory().is_pinned() and not x.is_pinned() and not x.npu().is_pinned()
    assert torch.zeros(2, pin_memory=True)[1:].is_pinned()
    (batch,) = torch.utils.data.DataLoader(x, 4, pin_memory=True)
    assert batch.is_pinned()
    assert batch.npu(non_blocking=True).to("cpu", non_blocking=True).tolist() == x.tolist()


def test_profiler(tmp_path):
    profiler, x = torch_npu.profiler, torch.ones(2, 2).npu()
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=2, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1
        ),
    ) as session:
        for _ in range(3):
            x @ x
            session.step()
    (trace,) = tmp_path.iterdir()
    assert trace.read_text().count('"aten::mm"') == 2

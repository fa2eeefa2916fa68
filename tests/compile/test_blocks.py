"""`compile_blocks`: which modules it takes, how often they are traced, and what still works."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers as hf
from compiled import assert_same, watched
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard

import opforge

TOKENS = torch.arange(18).view(2, 9)


@pytest.fixture
def traces():
    before = counters["stats"]["unique_graphs"]
    return lambda: counters["stats"]["unique_graphs"] - before


def block(width=16):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))


def stack():
    return nn.Sequential(nn.Linear(8, 16), block(), block(), block(), nn.Linear(16, 16))


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=30, num_hidden_layers=3, **sizes))


def found(model):
    with opforge.explain() as calls:
        opforge.compile_blocks(model)
    return [call.op.removeprefix("compile_blocks ") for call in calls if call.backend == "cpu"]


def test_which_modules_are_blocks():
    assert found(stack()) == ["Sequential"] * 3
    assert found(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))) == ["Sequential"]
    with torch.device("meta"):
        assert found(hf.T5Model(hf.T5Config(num_layers=3))) == ["T5Block"] * 6
        assert found(hf.ResNetModel(hf.ResNetConfig())) == ["ResNetBottleNeckLayer"] * 16
        assert found(hf.SwinModel(hf.SwinConfig())) == ["SwinLayer"] * 12
    assert not found(nn.ModuleList([nn.ReLU()]))
    with pytest.raises(TypeError, match="must be a torch"):
        opforge.compile_blocks(len)


def test_concurrent_first_calls_trace_one_block_for_any_size(traces):
    stock = opforge.freeze(stack())
    model = opforge.compile_blocks(copy.deepcopy(stock))
    inputs = [torch.randn(2 + index, 8) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for _ in range(2):  # at first, a block runs eagerly if it is reached during the trace
            with watched() as ran:
                results = list(pool.map(torch.no_grad()(model), inputs))
            assert_same(results, [*map(stock, inputs)], 10)
    assert traces() == 1 and ran.native_calls == 24
    assert model.state_dict().keys() == stock.state_dict().keys()
    for twin, calls in (copy.deepcopy(model), 3), (pickle.loads(pickle.dumps(model)), 0):
        with torch.no_grad(), watched() as ran:
            twin[2][0].weight.zero_()
            assert not torch.allclose(twin(inputs[0]), stock(inputs[0]))
        assert ran.native_calls == calls and traces() == 1


def gradients(model):
    result = model(TOKENS, labels=TOKENS)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat(
        [
            grad.flatten()
            for grad in torch.autograd.grad(result.loss, trained, materialize_grads=True)
        ]
    ), result


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "decoder_start_token_id": 0}
    config = hf.T5Config(vocab_size=30, num_layers=0, num_decoder_layers=3, **sizes)
    return hf.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("make", "kinds"), [(llama, 1), pytest.param(t5, 2, marks=pytest.mark.slow)]
)
def test_a_language_model_fills_its_cache_from_one_trace(traces, make, kinds):
    stock = make()
    model = opforge.compile_blocks(copy.deepcopy(stock))
    with watched() as ran:
        (own, result), (expected, stock_result) = map(gradients, (model, stock))
    assert_same(own, expected, 10)
    assert traces() == kinds and len(ran.programs) == 6 and not ran.refusals
    step = {"input_ids": TOKENS[:, :1]}
    if make is t5:
        step = {"input_ids": TOKENS, "decoder_input_ids": TOKENS[:, :1]}
    caches = result.past_key_values, stock_result.past_key_values
    with opforge.explain() as calls:
        steps = [
            run(**step, past_key_values=own)
            for run, own in zip((model, stock), caches, strict=True)
        ]
    assert_same(steps[0].logits, steps[1].logits, 10)
    assert "reads a key-value cache" in calls[0].reason


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_lora_on_int8_with_checkpoints_under_trainer(traces, tmp_path):
    stock = opforge.freeze(llama(), "int8")
    stock = peft.get_peft_model(stock, peft.LoraConfig(task_type="CAUSAL_LM"))
    options = {
        "max_steps": 2,
        "use_cpu": True,
        "gradient_checkpointing": True,
        "learning_rate": 0.01,
    }
    losses = []
    for model in opforge.compile_blocks(copy.deepcopy(stock)), stock:
        data = [{"input_ids": row, "labels": row, "unused": "text"} for row in TOKENS]
        trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, **options), train_dataset=data)
        with watched() as ran:
            losses.append(trainer.train().training_loss)
        assert len(ran.programs) == (0 if model is stock else 2 * 3 * 3)
    assert traces() == 1 and losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_model_without_blocks_is_compiled_whole_and_keeps_its_signature():
    model = opforge.compile_blocks(opforge.freeze(nn.GRU(4, 8)))
    assert [*inspect.signature(model.forward).parameters] == ["input", "hx"]
    with torch.no_grad(), watched() as ran:
        copy.deepcopy(model)(torch.randn(5, 3, 4))
    assert ran.programs


def test_explain_says_when_nothing_was_compiled():
    class Opaque(nn.Sequential):
        @torch.compiler.disable
        def forward(self, x):
            return super().forward(x)

    model = opforge.compile_blocks(nn.Sequential(*(Opaque(nn.Linear(4, 4)) for _ in range(2))))
    with opforge.explain() as calls:
        model(torch.randn(2, 4))
    assert "the block Opaque" in str(calls) and "Dynamo has left it alone" in str(calls)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_data_parallel_training(is_sharded, traces, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        stock, x = stack(), torch.randn(5, 8)
        model = opforge.compile_blocks(copy.deepcopy(stock))
        for part in (*model[1:4], model) if is_sharded else ():
            fully_shard(part)
        run = model if is_sharded else nn.parallel.DistributedDataParallel(model)
        with watched() as ran:
            for own in run, stock, run, stock:
                own(x).square().sum().backward()
        grads = [
            weight.grad.full_tensor() if is_sharded else weight.grad
            for weight in model.parameters()
        ]
        assert_same(grads, [weight.grad for weight in stock.parameters()], 10)
        assert traces() == 1 and len(ran.programs) == 12
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("weights", [None, "int8"])
def test_an_adapter_joins_the_products_of_its_base(weights):
    base = opforge.freeze(nn.Sequential(nn.Linear(64, 96)), weights)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["0"], init_lora_weights=False)
    model = nn.Sequential(peft.inject_adapter_in_model(config, base), nn.Tanh())
    x = torch.randn(3, 20, 64, requires_grad=True)
    trained = x, *(weight for weight in model.parameters() if weight.requires_grad)
    expected = torch.autograd.grad(model(x).sum(), trained)
    with watched() as ran:
        found = torch.autograd.grad(opforge.compile_blocks(model)(x).sum(), trained)
    assert_same(found, expected, 10)
    assert sum("+residual" in step for step in ran.steps) == 2 and not ran.operators
    for program in ran.programs:
        scalings = [step for step in program.work if step.name == "fused(mul)"]
        assert scalings and all(4 in program.buffers[it.results[0].buffer].shape for it in scalings)


def test_adapters_with_dropout_share_one_trace_and_save_their_input_once(traces):
    config = hf.LlamaConfig(**llama().config.to_dict() | {"num_key_value_heads": 1})
    adapters = peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False)
    model = opforge.compile_blocks(
        peft.get_peft_model(hf.LlamaForCausalLM(config), adapters)
    ).train()
    weight = next(weight for weight in model.parameters() if weight.requires_grad)
    mask = torch.ones_like(TOKENS).index_fill(1, torch.tensor(3), 0)

    def loss():
        torch.manual_seed(0)
        return model(TOKENS, attention_mask=mask, labels=TOKENS, use_cache=False).loss

    with watched() as ran:
        (grad,) = torch.autograd.grad(before := loss(), weight)
    assert traces() == 1 and ran.steps.count("npu_dropout_do_mask") == 3 * 4
    assert "sum" not in ran.operators  # of the repeated heads' gradients
    weight.data += (step := 1e-2) * grad / grad.norm()
    assert (loss() - before).item() / step == pytest.approx(grad.norm().item(), rel=0.05)


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_head_whose_logits_nobody_reads_runs_in_chunks(returns_logits):
    def f(x, labels):
        logits = head(x).float()
        targets = nn.functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
        loss = nn.functional.cross_entropy(logits.view(-1, 5000), targets.view(-1), reduction="sum")
        return loss, logits if returns_logits else None

    head, x, labels = nn.Linear(16, 5000), torch.randn(4, 40, 16), torch.randint(5000, (4, 40))
    with watched() as ran:
        results = [run(x, labels)[0] for run in (torch.compile(f, backend="opforge"), f)]
        found, expected = (
            (loss, *torch.autograd.grad(loss, [*head.parameters()])) for loss in results
        )
    assert_same(found, expected, 10)
    assert ("_linear_cross_entropy" in ran.operators) != returns_logits


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="torch lacks it")
@pytest.mark.parametrize("context", [nullcontext, opforge.accelerate])
def test_a_compiled_linear_cross_entropy_runs_in_chunks(context):
    head, x, labels = nn.LinearCrossEntropyLoss(16, 5000), torch.randn(160, 16), torch.arange(160)
    expected = torch.autograd.grad(head(x, labels), [*head.parameters()])
    with context(), watched() as ran:
        loss = torch.compile(head, backend="opforge", fullgraph=True)(x, labels)
        assert_same(torch.autograd.grad(loss, [*head.parameters()]), expected, 10)
    assert "_linear_cross_entropy" in ran.operators

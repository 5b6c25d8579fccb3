"""`torch.compile` and export against eager."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from examples.mingpt.model import GPT
from tests.small_models import TRAINING_STEPS, eager
from tests.support import compiles, to_cpu, total
from torch_tpu._compile import runner

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def check(function, make_inputs, calls=2, **options):
    """Compares results, gradients and the inputs afterwards with eager's, from one seed."""
    runs = []
    for variant in (torch.compile(function, **({"fullgraph": True} | options)), function):
        torch.manual_seed(0)
        runs.append([])
        for _ in range(calls):
            inputs = make_inputs()
            result = variant(*inputs)
            leaves = [x for x in inputs if getattr(x, "requires_grad", False)]
            grads = torch.autograd.grad(result.float().square().sum(), leaves) if leaves else ()
            runs[-1].append(to_cpu((result, grads, inputs)))
    assert_close(*runs, rtol=1e-4, atol=1e-5)


def rand(*shape, grad=False):
    return torch.randn(shape).to("tpu").requires_grad_(grad)


@pytest.mark.parametrize(
    "shapes", [((9, 3), (2, 3, 5)), ((2, 3, 5), (5, 9)), ((3, 9), (9, 5)), ((2, 3, 5), (2, 5, 7))]
)
def test_grouped_mm_takes_float32_and_any_width(shapes):
    ends = torch.tensor([4, 9]).int().tpu() if 2 in map(len, shapes) else None
    check(lambda a, b: torch._grouped_mm(a, b, ends), lambda: [rand(*s, grad=True) for s in shapes])


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 4, 5), (2, 1, 1, 5), (4, 5)])
def test_a_broadcast_attention_bias_gets_the_cpus_gradient(shape):
    def gradient(attend, device):
        torch.manual_seed(0)
        q, k, v = (torch.randn(2, 3, length, 8).to(device) for length in (4, 5, 5))
        bias = torch.randn(shape).to(device).requires_grad_()
        return torch.autograd.grad(attend(q, k, v, bias).square().sum(), bias)[0].cpu()

    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias.flatten().tanh().view(shape))

    for variant in (attend, torch.compile(attend)):
        assert_close(gradient(variant, "tpu"), gradient(attend, "cpu"))


@pytest.mark.parametrize("name", ["gpt", "mlp", "gru", "cnn"])
def test_training_matches_eager(name):
    def losses(transform):
        torch.manual_seed(0)
        step = TRAINING_STEPS[name]("tpu", transform)
        return [step().item() for _ in range(3)]

    assert_close(losses(torch.compile), losses(eager), rtol=0, atol=1e-4)


def test_each_graph_is_one_op_and_one_program():
    model = GPT(20, 8, 2, 16, 2).to("tpu")
    loss_of, ids = torch.compile(model.loss, backend="tpu"), torch.randint(20, (2, 8)).to("tpu")
    with torch.tpu.set_eager_mode("strict"):
        for _ in range(2):
            launches, ops = total("launches"), total("ops")
            loss = loss_of(ids, ids)
            assert (total("launches") - launches, total("ops") - ops) == (1, 1)
            seed = torch.ones(()).to("tpu")
            launches = total("launches")
            torch.autograd.grad(loss, list(model.parameters()), seed)
            assert total("launches") - launches == 1


@pytest.mark.parametrize("backend", ["inductor", "tpu"])
@pytest.mark.parametrize("option", ["reduce-overhead", "max-autotune"])
def test_every_mode_is_accepted(backend, option):
    check(lambda x: x.sin() * 2, lambda: [rand(3, grad=True)], backend=backend, mode=option)


def test_other_devices_are_left_to_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: seen.append(1) or graph
    )
    function = torch.compile(lambda x: x + 1)
    assert function(torch.ones(1, device="tpu")).item() == 2
    assert not seen
    assert function(torch.ones(1)).item() == 2
    assert seen


def test_an_unknown_option_lists_the_valid_ones():
    with pytest.raises(Exception, match=r"no option 'fast'.*bucket_size"):
        torch.compile(torch.neg, backend="tpu", options={"fast": True})(rand(1))


def test_the_tpu_backend_takes_inductors_options():
    options = {"max_autotune": True, "triton.cudagraphs": True}
    check(torch.neg, lambda: [rand(2)], backend="tpu", options=options)


def test_the_debug_callback_gets_each_graph():
    seen = []
    options = {"debug_callback": seen.append}
    check(lambda x: x.sin(), lambda: [rand(2, grad=True)], backend="tpu", options=options)
    (debug,) = seen
    assert "sin" in debug.pre_autograd_fx_code[0]
    assert "aten.sin" in debug.post_autograd_fx_forward_code[0]
    assert "aten.cos" in debug.post_autograd_fx_backward_readable[0]


def test_the_cpus_random_ops_keep_their_order():
    def function(x):
        return torch.bernoulli(x.sigmoid().cpu()), torch.rand(8)

    check(function, lambda: [rand(8)])


def test_only_a_refusal_moves_an_op_out_of_its_capture(monkeypatch):
    def broken(*_):
        raise RuntimeError("no refusal")

    def function(x):
        return x[x.flatten().argsort() > 0].sum()

    before = torch.tpu.metrics()["capture_refusals"].get("aten::index.Tensor", 0)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(function, lambda: [rand(3)], calls=1)
    assert torch.tpu.metrics()["capture_refusals"]["aten::index.Tensor"] == before + 1

    failures = iter([broken])
    monkeypatch.setattr(runner, "_as_traced", lambda _, x: next(failures, lambda x: x)(x))
    with pytest.raises(RuntimeError, match="no refusal"):
        torch.compile(lambda x: x.cos())(rand(3))


def test_mutation_and_aliases(mode):
    def function(x, y):
        x[1:].mul_(y[0])
        doubled = y * 2
        return x.T, doubled, doubled[1:], y[1]

    check(function, lambda: [rand(3, 4).T[1:], rand(2, 3)])
    x = rand(3, 3)
    view, whole, part, _ = torch.compile(function)(x, rand(2, 3))
    view.fill_(1), whole.fill_(2)
    assert (x.sum().item(), part.sum().item()) == (9, 6)


def test_a_mutated_input_is_donated(program_of):
    function, x = torch.compile(lambda x: x.add_(1)), rand(4, 4)
    assert "tf.aliasing_output" in program_of(lambda: function(x))


def test_dropout_draws_as_in_eager(mode):
    def function(x):
        return F.scaled_dot_product_attention(x, x, F.dropout(x, 0.3), dropout_p=0.2)

    check(function, lambda: [rand(1, 2, 4, 8, grad=True)])


def test_checkpointing_with_dropout():
    def function(x, w):
        return checkpoint(lambda x: F.dropout((x @ w).sin(), 0.5) @ w, x, use_reentrant=False)

    check(function, lambda: [rand(4, 4, grad=True), rand(4, 4, grad=True)])


def test_autocast():
    def function(x):
        with torch.autocast("tpu"):
            return F.linear(x, x).relu()

    check(function, lambda: [rand(4, 4, grad=True)])


def test_graph_breaks(mode):
    def function(x):
        y = x.cos()
        if y.sum() > 0:
            y = y[y > 0.5]
        return y * 3

    check(function, lambda: [rand(9, grad=True)], fullgraph=False)


def test_dynamic_sizes_and_numbers():
    def function(x, scale):
        return F.scaled_dot_product_attention(x, x, x).view(x.size(2), -1) * scale + x.size(2)

    sizes = iter([3, 5, 7, 5] * 2)

    def inputs():
        size = next(sizes)
        return [rand(1, 2, size, 4, grad=True), size / 4]

    check(function, inputs, calls=4, dynamic=True)


@torch.library.custom_op("test_torch_compile::scale", mutates_args=["count"])
def scale(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count.add_(1)
    return x * count.item()


scale.register_fake(lambda x, count: torch.empty_like(x))


def test_custom_ops():
    check(lambda x, count: scale(x.sin(), count).cos(), lambda: [rand(3), rand()])


def test_cond():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x, (x + 1,))

    shifts = iter([9, -9] * 2)
    check(function, lambda: [(rand(3) + next(shifts)).requires_grad_()])


def test_while_loop():
    def function(x):
        start = torch.zeros((), device=x.device)
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.cos() * i), (start, x))[
            1
        ]

    check(function, lambda: [rand(3)])


def test_a_compiled_optimizer_step():
    def train(transform):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to("tpu")
        optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = transform(optimizer.step)
        for number in range(6):
            if number == 3:
                before = compiles()
            optimizer.zero_grad()
            model(rand(4, 3)).square().sum().backward()
            step()
            schedule.step()
        assert compiles() == before
        return to_cpu(model.state_dict())

    assert_close(train(torch.compile), train(lambda step: step))


def test_a_bad_index_still_raises(mode):
    function = torch.compile(lambda x, ids: F.embedding(ids, x) + 1)
    with pytest.raises(IndexError, match="aten::embedding"):
        function(rand(3, 2), torch.tensor([5]).to("tpu")).cpu()


def uses_eig(x):
    return torch.linalg.eigvals(x * 2).abs().sum()


def test_an_op_without_a_lowering_falls_back(fallback_allowed):
    check(uses_eig, lambda: [rand(3, 3)])


def test_a_forbidden_fallback_names_the_op_and_the_line():
    with pytest.raises(NotImplementedError, match="eig") as caught:
        torch.compile(uses_eig)(rand(3, 3))
    line = uses_eig.__code__.co_firstlineno + 1
    assert f'test_torch_compile.py", line {line}' in "".join(caught.value.__notes__)


RUN_IN_JAX = """
import json, sys, jax, jax.extend, numpy as np
text, arguments = json.load(open(sys.argv[1]))
jax.config.update("jax_enable_x64", True)
backend = jax.extend.backend.get_backend()
program = backend.compile_and_load(text, backend.devices()[:1])
results = program.execute([jax.device_put(np.array(*argument)) for argument in arguments])
print(json.dumps([np.asarray(result).tolist() for result in results]))
"""


@pytest.mark.parametrize("given", ["module", "exported program"])
def test_jax_runs_an_export(python, tmp_path, given):
    model, ids = GPT(20, 8, 1, 16, 2, dropout=0.1).eval(), torch.randint(20, (2, 8))
    want = model(ids).detach()
    if given == "module":
        exported = torch.tpu.export_stablehlo(model.to("tpu"), (ids.to("tpu"),))
    else:
        exported = torch.tpu.export_stablehlo(torch.export.export(model, (ids,)))
        assert model.head.weight.is_cpu
    arguments = [(x.tolist(), x.numpy().dtype.name) for x in (*exported.weights.values(), ids)]
    (tmp_path / "job").write_text(json.dumps([exported.text, arguments]))
    output = python(["-c", RUN_IN_JAX, tmp_path / "job"], JAX_PLATFORMS="cpu")
    assert_close(torch.tensor(json.loads(output.splitlines()[-1])[0]), want)


@pytest.mark.parametrize("model", [nn.Dropout(), nn.BatchNorm1d(3)])
def test_what_cannot_be_exported_says_so(model):
    with pytest.raises(NotImplementedError, match=r"eval\(\)"):
        torch.tpu.export_stablehlo(model, (torch.ones(2, 3),))


@pytest.mark.slow
def test_an_export_marks_its_results_after_a_bad_index(python, tmp_path):
    class Lookup(nn.Embedding):
        def forward(self, ids):
            rows = super().forward(ids)
            return rows, rows.argmax(1)

    exported = torch.tpu.export_stablehlo(Lookup(3, 2), (torch.tensor([1, 2]),))
    arguments = [(exported.weights["weight"].tolist(), "float32"), ([1, 3], "int64")]
    (tmp_path / "job").write_text(json.dumps([exported.text, arguments]))
    output = python(["-c", RUN_IN_JAX, tmp_path / "job"], JAX_PLATFORMS="cpu")
    rows, best = json.loads(output.splitlines()[-1])
    assert torch.tensor(rows).isnan().all()
    assert best == [2**63 - 1] * 2

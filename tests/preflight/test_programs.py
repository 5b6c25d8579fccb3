"""What else a script may use: many chips, loops with no optimizer, torch.compile, kernels."""

import pytest

from tests.preflight.support import keys_in, line_of, preflight, script
from tests.support import PROJECT

pytestmark = pytest.mark.libtpu

SHARDED = """
    import os, torch
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("tpu_dist")
    torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
    model = fully_shard(torch.nn.Linear(4096, 4096, bias=False, dtype=torch.bfloat16))
    optimizer = torch.optim.SGD(model.parameters())
    print("world", torch.distributed.get_world_size())
    while True:
        model(torch.ones(8, 4096, dtype=torch.bfloat16, device="tpu")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save(model.weight.to_local(), "shard.pt")
"""


@pytest.mark.parametrize(
    "target, flags",
    [("v6e-16", ["--shapes-only"]), pytest.param("tpu7x-16", [], marks=pytest.mark.slow)],
)
def test_one_process_stands_for_a_rank(tmp_path, target, flags):
    path, weight = script(tmp_path, SHARDED), 2 * 4096 * 4096
    arguments = "--json", "--steps", 2, "--bundle", "bundle", *flags, path
    done = preflight(*arguments, target=target, cwd=tmp_path)
    assert done.status == 0 and "world 16" in done.err, done.err
    assert done.report["steps"] == 2 and not (tmp_path / "shard.pt").exists()
    assert done.report["step_estimate"]["collective_bytes"] == weight + weight / 16
    for collective in (b"stablehlo.all_gather", b"stablehlo.reduce_scatter"):
        assert any(collective in key for key in keys_in(tmp_path / "bundle"))


@pytest.mark.slow
def test_a_loop_with_no_optimizer_stops_and_shows_its_recompiles(tmp_path):
    source = """
        import itertools, torch
        for length in itertools.count(2):
            torch.ones(length).to("tpu").sum().item()
    """
    report = preflight("--json", "--steps", 3, script(tmp_path, source)).report
    assert report["passed"] and report["steps"] == 3
    assert [row["step"] for row in report["recompiles"]] == [2, 3]


@pytest.mark.slow
def test_an_op_inside_a_compiled_graph_is_named(tmp_path):
    source = """
        import torch
        @torch.compile
        def f(x):
            x = x.sin()
            print(x.sum().item())
            return x.cdouble().permute(2, 0, 1).contiguous()
        f(torch.ones(5, 5, 5).to("tpu")).cpu()
    """
    path = script(tmp_path, source)
    (problem,) = preflight("--json", "--shapes-only", path).report["problems"]
    assert problem.startswith(f"view at {line_of(path, 'contiguous')}")


@pytest.mark.slow
def test_a_scaler_steps_and_a_kernel_for_the_tpu_runs_here(tmp_path):
    source = """
        import torch
        q = torch.nn.Parameter(torch.ones(1, 1, 2048, 128, dtype=torch.float32).to("tpu"))
        optimizer, scaler = torch.optim.SGD([q]), torch.amp.GradScaler("tpu")
        with torch.autocast("tpu"):
            mixed = torch.nn.functional.scaled_dot_product_attention(q, q, 2 * q, is_causal=True)
        scaler.scale(loss := mixed.mean()).backward()
        scaler.step(optimizer)
        print("loss", loss.item())
    """
    for flags, loss in (([], 2), (["--shapes-only"], 1)):
        bundle = tmp_path / "bundle"
        done = preflight("--json", "--bundle", bundle, *flags, script(tmp_path, source))
        assert done.report["passed"] and f"loss {loss}.0" in done.err
        assert done.report["step_ends_at"] == "optimizer.step()"
        assert any(b"tpu_custom_call" in key for key in keys_in(bundle))


@pytest.mark.slow
def test_the_library_of_kernels_has_a_strict_scripts_programs(tmp_path):
    source = """
        import torch
        x, y = (torch.ones(256, 256, dtype=torch.bfloat16).to("tpu") for _ in range(2))
        results = torch.nn.functional.gelu(x), x * y, x.softmax(-1), x @ y
    """
    sizes = "--shapes", "256x256", "--dtypes", "bfloat16"
    library, own = tmp_path / "library", tmp_path / "own"
    done = preflight("--shapes-only", "--bundle", library, PROJECT / "tools/common_ops.py", *sizes)
    assert done.status == 0, done.out + done.err
    preflight("--bundle", own, script(tmp_path, source), TORCH_TPU_EAGER_MODE="strict")
    assert len(keys_in(own)) == 4 and keys_in(own) < keys_in(library)

"""What else a script may use: many chips, loops with no optimizer, torch.compile, kernels."""

import math

import pytest

from tests.preflight.support import dumps_in, keys_in, line_of, preflight, script
from tests.support import PROJECT
from torch_tpu._preflight import wording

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
def test_one_process_stands_for_a_rank(either, tmp_path, target, flags):
    path, weight = script(tmp_path, SHARDED), 2 * 4096 * 4096
    arguments = "--json", "--steps", 2, *flags, path
    done = either(*arguments, target=target, cwd=tmp_path, TORCH_TPU_DUMP_DIR="dumps")
    assert done.status == 0 and "world 16" in done.err, done.err
    assert done.report["steps"] == 2 and not (tmp_path / "shard.pt").exists()
    assert done.report["step_estimate"]["collective_bytes"] == weight + weight / 16
    for collective in ("stablehlo.all_gather", "stablehlo.reduce_scatter"):
        assert any(collective in text for text in dumps_in(tmp_path / "dumps").values())


@pytest.mark.slow
def test_a_compiled_layer_and_its_collectives_are_one_program_at_any_depth(either, tmp_path):
    path, steps, counts = PROJECT / "tools" / "llama_simple_fsdp.py", [], []
    for layers in (3, 12):
        arguments = "--json", "--shapes-only", "--steps", 3, path, "tiny", f"--layers={layers}"
        done = either(*arguments, target="v6e-8", TORCH_TPU_DUMP_DIR=tmp_path / str(layers))
        assert done.status == 0, done.err
        steps.append(done.report["step_estimate"])
        # The optimizer's step is one program while it is short, and else a few that repeat.
        counts.append(
            sum(bool(x["collective_bytes"] or x["product_flops"]) for x in done.report["programs"])
        )
    shallow, deep = steps
    assert counts[0] == counts[1]
    assert deep["launches_with_collectives"] - shallow["launches_with_collectives"] == 2 * 9
    assert deep["collective_bytes_with_products"] >= 0.9 * deep["collective_bytes"]
    parts = "dot_general", "all_gather", "all_reduce"
    layers = [x for x in dumps_in(tmp_path / "3").values() if all(part in x for part in parts)]
    assert {"reduce_scatter" in text for text in layers} == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("target, sides", [("v6e-8", [2, 4, 1]), ("v5p-16", [2, 2, 4])])
def test_a_mesh_is_laid_over_the_slice(either, tmp_path, target, sides):
    source = """
        import torch, torch.distributed as dist
        from torch_tpu._distributed import groups
        dist.init_process_group("tpu_dist")
        places = [place[:3] for _slice, place in groups.coordinates()]
        print("sides", [len(set(axis)) for axis in zip(*places)], len(set(map(tuple, places))))
        x = torch.ones(4, device="tpu")
        dist.all_reduce(x)
        print("sum", x[0].item())
    """
    done, chips = either(script(tmp_path, source), target=target), math.prod(sides)
    assert done.status == 0 and f"sides {sides} {chips}\nsum {chips}.0" in done.out, done.err


REPLICATED = """
    import torch, torch.distributed as dist
    dist.init_process_group("tpu_dist")
    everyones, gathered, own = [None] * 4, [None] * 4, [None]
    dist.all_gather_object(everyones, "x" * 9000)
    dist.gather_object({"a": 1}, gathered)
    dist.scatter_object_list(own, list("abcd"))
    assert (everyones, gathered, own) == (["x" * 9000] * 4, [{"a": 1}] * 4, ["a"])
    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))).to("tpu")
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=2)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(torch.ones(8, 512, device="tpu")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.slow
def test_ranks_agree_with_shapes_only_as_they_do_with_values(uncompiled, tmp_path):
    arguments = "--json", "--steps", 3, script(tmp_path, REPLICATED)
    steps = []
    for flags in ([], ["--shapes-only"]):
        done = uncompiled(*flags, *arguments, target="v5e-4")
        assert done.status == 0, done.err
        steps.append(done.report["step_estimate"])
    # The waits inside `all_gather_object` are no steps.
    assert [step["step"] for step in steps] == [3, 3]
    assert steps[0] == steps[1] and steps[0]["collective_bytes"] == 4 * 4 * 513 * 512


@pytest.mark.slow
def test_only_the_targets_programs_are_dumped(uncompiled, tmp_path):
    source = """
        import subprocess, sys, torch
        child = "import torch; torch.ones(2, device='tpu').cos().cpu()"
        subprocess.run([sys.executable, "-c", child], check=True)
        torch.ones(2, device="tpu").sin().cpu()
    """
    done = uncompiled(script(tmp_path, source), TORCH_TPU_DUMP_DIR=tmp_path / "dumps")
    (dump,) = (tmp_path / "dumps").iterdir()
    assert done.status == 0 and "stablehlo.sine" in dump.read_text()


@pytest.mark.slow
def test_a_loop_with_no_optimizer_stops_and_shows_its_recompiles(either, tmp_path):
    source = """
        import itertools, torch
        for length in itertools.count(2):
            torch.ones(length).to("tpu").sum().item()
    """
    report = either("--json", "--steps", 3, script(tmp_path, source)).report
    assert report["passed"] and report["steps"] == 3
    assert [row["step"] for row in report["recompiles"]] == [2, 3]


@pytest.mark.slow
def test_a_compiled_graphs_work_is_counted_at_its_own_lines(either, tmp_path):
    source = """
        import torch
        @torch.compile
        def f(x, y):
            x = x.sin()
            return x @ y
        f(torch.ones(3000, 10).to("tpu"), torch.ones(10, 500).to("tpu")).cpu()
    """
    path = script(tmp_path, source)
    report = either("--json", "--shapes-only", path).report
    assert report["passed"] and report["step_estimate"]["product_flops"] == 2 * 3000 * 10 * 500
    assert report["wasteful_shapes"][-1]["line"].startswith(line_of(path, "x @ y"))


@pytest.mark.slow
@pytest.mark.libtpu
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
def test_a_scaler_steps_and_a_kernel_for_the_tpu_runs_here(either, tmp_path):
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
        dumps = tmp_path / f"dumps{loss}"
        done = either("--json", *flags, script(tmp_path, source), TORCH_TPU_DUMP_DIR=dumps)
        assert done.report["passed"] and f"loss {loss}.0" in done.err
        assert done.report["step_ends_at"] == "optimizer.step()"
        assert any("tpu_custom_call" in text for text in dumps_in(dumps).values())
        uncounted = "flash attention, are not counted" in wording.for_terminal(done.report)
        assert uncounted == done.report["no_compile"]


@pytest.mark.slow
@pytest.mark.libtpu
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

"""One quick look at the simulated TPU. `make test-simulated` has the rest."""

from tests.support import PROJECT


def test_a_model_trains_on_it_with_no_sign_of_libtpu(python, monkeypatch):
    monkeypatch.chdir(PROJECT)
    program = """
        import os
        before = set(os.environ)
        import torch
        from tools import simulator

        for seed, kind in enumerate(simulator.KINDS):
            simulator.delay(kind, 0.002, seed)
        losses = []
        for device in ("tpu", "cpu"):
            torch.manual_seed(0)
            model, x = torch.nn.Linear(4, 2).to(device), torch.randn(3, 4).to(device)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                (loss := model(x).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.cpu())
        torch.testing.assert_close(*losses)
        assert simulator.count("LoadedExecutable_Execute") > 0
        assert not [name for name in set(os.environ) - before if "TPU" in name]
        print(torch.tpu.device_count(), torch.tpu.get_device_name(), torch.tpu.mem_get_info()[1])
    """
    output = python(program, TORCH_TPU_PLATFORM="simulated:v6e-4")
    assert output == f"4 TPU v6 lite (simulated) {32 << 30}\n"

"""Sparse tensors, and training with sparse gradients."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

from tests.distributed.ranks import results
from tests.support import compiles, on_both

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:To copy construct")
OPTIMIZERS = {
    "sgd": lambda weights: optim.SGD(weights, 0.1),
    "momentum": lambda weights: optim.SGD(weights, 0.1, momentum=0.9),
    "adagrad": lambda weights: optim.Adagrad(weights, 0.1),
    "adam": lambda weights: optim.SparseAdam(weights, 0.1),
}


def trained(device, table, optimizer, steps=3):
    """Each step has two batches, and a table that is used twice."""
    table.to(device)
    optimizer = OPTIMIZERS[optimizer](list(table.parameters()))
    for _ in range(steps):
        optimizer.zero_grad()
        for ids in torch.randint(20, (2, 4, 3)).to(device):
            (table(ids).sin() + table(ids.flip(0)).square()).sum().backward()
        assert table.weight.grad.is_sparse
        optimizer.step()
    return table.weight


@pytest.mark.parametrize(
    "name", [x if x == "adam" else pytest.param(x, marks=slow) for x in OPTIMIZERS]
)
def test_an_embedding_trains(name):
    assert_close(*on_both(lambda device: trained(device, nn.Embedding(20, 3, sparse=True), name)))


@slow
@pytest.mark.parametrize("reduction, padding", [("sum", None), ("mean", 2)])
def test_a_bag_trains(both, reduction, padding):
    def program(device):
        table = nn.EmbeddingBag(20, 3, mode=reduction, sparse=True, padding_idx=padding)
        return trained(device, table, "adam", steps=2)

    assert_close(*both(program))


@slow
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_varying_numbers_of_entries_stop_compiling(name):
    table = nn.Embedding(5000, 4, sparse=True).to("tpu")
    optimizer = OPTIMIZERS[name](list(table.parameters()))
    for step, count in enumerate((90 + torch.randperm(32)).tolist()):
        if step == 16:
            warm = compiles()
        optimizer.zero_grad()
        table(torch.randint(5000, (count,)).to("tpu")).square().sum().backward()
        optimizer.step()
    assert compiles() == warm


@slow
def test_a_bad_batch_leaves_the_gradient_and_the_weights():
    table = nn.Embedding(5, 2, sparse=True).to("tpu")
    table(torch.tensor([1, 3]).to("tpu")).sum().backward()
    before = table.weight.grad.to_dense().cpu()
    with pytest.raises(IndexError):
        table(torch.tensor([1, 7]).to("tpu")).sum().backward()
    assert_close(table.weight.grad.to_dense().cpu(), before)


def uncoalesced(device, *sizes, dense=()):
    indices = torch.stack([torch.randint(size, (9,)) for size in sizes])
    return torch.sparse_coo_tensor(indices, torch.randn(9, *dense), (*sizes, *dense)).to(device)


def reloaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


OPS = {
    "coalesce": lambda a, b, x: (a.coalesce().indices(), a.coalesce().values()),
    "add": lambda a, b, x: (a + b, a.sub(b, alpha=2), x + a, a.coalesce() + b.coalesce()),
    "mul": lambda a, b, x: (a * 2, a * x, x[0] * a, a * b, a.clone().mul_(b), a / 3),
    "mask": lambda a, b, x: (x.sparse_mask(a.coalesce()), b.sparse_mask(a.coalesce())),
    "sum": lambda a, b, x: (a.sum(), torch.sparse.sum(a), torch.sparse.sum(a, 0), a.norm()),
    "move": lambda a, b, x: (a.transpose(0, 1), torch.cat([a, b]), a.unsqueeze(0), a[1]),
    "convert": lambda a, b, x: (x.relu().to_sparse(), x.relu().to_sparse(1), a.double()),
    "copy": lambda a, b, x: (reloaded(a), copy.deepcopy(a), torch.zeros_like(a) + a),
}


@slow
@pytest.mark.parametrize("dense", [(), (2,)])
@pytest.mark.parametrize("name", OPS)
def test_ops(name, dense):
    def program(device):
        a, b = (uncoalesced(device, 3, 4, dense=dense) for _ in range(2))
        outputs = OPS[name](a, b, torch.randn(3, 4, *dense).to(device))
        return [(x.is_sparse, x.to_dense()) for x in outputs]

    assert_close(*on_both(program))


@slow
def test_a_sparse_factor_broadcasts():
    """The CPU's sparse product is wrong here."""
    a, x = uncoalesced("tpu", 3, 1), torch.randn(2, 3, 4)
    assert_close((a * x.to("tpu")).to_dense().cpu(), a.to_dense().cpu() * x)


def test_printing():
    shown = [str(torch.eye(2).to_sparse().to(device)) for device in ("tpu", "cpu")]
    assert shown[0].replace("device='tpu:0', ", "").split() == shown[1].split()


@pytest.mark.parametrize("layout", [pytest.param(torch.sparse_coo, marks=slow), torch.sparse_csr])
def test_a_product_and_its_gradients(layout):
    def program(device):
        a = torch.randn(5, 4).relu().to_sparse(layout=layout).to(device).requires_grad_()
        x = torch.randn(4, 3).to(device).requires_grad_()
        for _ in range(2):
            (product := torch.sparse.mm(a, x)).sin().sum().backward()
        assert a.grad.layout == layout
        return product, a.grad.to_dense(), x.grad, product.T @ a, a @ x[:, 0].detach()[:, None]

    assert_close(*on_both(program))


@pytest.mark.parametrize("index", [3, -1])
def test_an_index_out_of_range_raises(index):
    parts = torch.tensor([[0, index]]).to("tpu"), torch.ones(2, device="tpu"), (3,)
    with pytest.raises(RuntimeError, match=str(index)):
        torch.sparse_coo_tensor(*parts, check_invariants=True)
    with pytest.raises(RuntimeError, match=f"size is 3 but found index {index}"):
        torch.sparse_coo_tensor(*parts).to_dense().cpu()


def test_indices_that_are_changed_are_checked_again():
    x = uncoalesced("tpu", 4).coalesce()
    x._indices().add_(4)
    with pytest.raises(RuntimeError, match="size is 4"):
        x.to_dense().cpu()


def test_an_op_that_is_missing_names_the_way_out():
    with pytest.raises(NotImplementedError, match=r"_sparse_softmax.*to_dense\(\)"):
        torch.sparse.softmax(uncoalesced("tpu", 3, 4), 1)


def data_parallel(device):
    dist.init_process_group()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Embedding(30, 2, sparse=True).to(device))
    optimizer = optim.SparseAdam(list(model.parameters()), 0.1)
    torch.manual_seed(rank := dist.get_rank())
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randint(1, 30, (2 + step + 3 * rank,)).to(device)).sin().sum().backward()
        optimizer.step()
    return model.module.weight.tolist()


@slow
def test_ddp():
    assert_close(results(data_parallel, 2, "tpu"), results(data_parallel, 2, "cpu"))

"""How large the compile pool is."""

import os

import pytest

from _systole import host, variables


@pytest.mark.parametrize(
    ("cores", "gibibytes", "ranks", "threads"),
    [
        (8, 64, 1, 8),
        (8, 9, 1, 4),
        (96, 512, 8, 12),
        (96, 64, 8, 4),
        (224, 1024, 1, 32),
        (2, 1, 4, 1),
    ],
)
def test_the_default_is_a_ranks_share_of_the_host(monkeypatch, cores, gibibytes, ranks, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(host, "memory_bytes", lambda: gibibytes << 30)
    assert host.compile_threads(ranks) == threads


def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path):
    limit = tmp_path / "memory.max"
    physical = host.memory_bytes(limit)
    for text, expected in (("4096\n", 4096), ("max\n", physical)):
        limit.write_text(text)
        assert host.memory_bytes(limit) == expected


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "many", " "])
def test_a_count_that_is_no_positive_number_names_the_variable(text):
    with pytest.raises(ValueError, match=r"TORCH_TPU_COMPILE_THREADS cannot be .* positive number"):
        variables.COMPILE_THREADS.read({"TORCH_TPU_COMPILE_THREADS": text})


@pytest.mark.parametrize(("text", "threads"), [("", None), ("3", 3), ("9" * 30, 1024)])
def test_any_positive_number_is_taken(text, threads):
    assert variables.COMPILE_THREADS.read({"TORCH_TPU_COMPILE_THREADS": text}) == threads

"""Drafts, against a plain search."""

import random

from torch_tpu._serving.speculation import Drafter, accepted


def searched(tokens, count, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * count)[:count]
    return []


def test_drafts_follow_the_latest_of_the_longest_matches():
    choose = random.Random(0)
    for _ in range(500):
        tokens = choose.choices(range(3), k=choose.randint(1, 20))
        settings = choose.randint(1, 6), choose.randint(1, 3), choose.randint(3, 25)
        assert Drafter(*settings)(tokens) == searched(tokens, *settings)


def test_drafts_count_until_the_first_wrong_one():
    assert accepted([], [7]) == [7]
    assert accepted([1, 2, 3], [1, 5, 3, 4]) == [1, 5]
    assert accepted([1, 2], [1, 2, 9, 8]) == [1, 2, 9]

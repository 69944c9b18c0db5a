import random

import pytest

from hrl_jax.findings.minimise import search


def shortest(utterances, credit, reproduces):
    steps, tried = search(utterances, credit), 1
    try:
        candidate = next(steps)
        while True:
            candidate, tried = steps.send(reproduces(candidate)), tried + 1
    except StopIteration as end:
        return end.value, tried


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_needed_words_stay_whether_credit_is_right_wrong_or_absent(seed):
    rng = random.Random(seed)
    turns = [[f"w{turn}.{at}" for at in range(rng.randint(1, 12))] for turn in range(rng.randint(2, 4))]
    needed = {rng.choice(turns[-1]), *rng.sample([word for turn in turns for word in turn], 2)}
    expected = tuple(filter(None, (" ".join(word for word in turn if word in needed) for turn in turns)))
    right = [[(f" {word}", float(word in needed)) for word in turn] for turn in turns]
    wrong = [[(f" {word}", rng.gauss(0, 1)) for word in turn] for turn in turns]
    for credit in right, wrong, None:
        utterances = ["".join(text for text, _ in turn) for turn in right]
        assert shortest(utterances, credit, lambda said: needed <= {*" ".join(said).split()})[0] == expected


def test_right_credit_takes_one_guess_and_one_check_of_each_word():
    credit = [[(f" {word}", float(word in "cj")) for word in "abcdefghijkl"]]
    utterances, reproduces = [" ".join("abcdefghijkl")], lambda said: {"c", "j"} <= {*said[0]}
    assert shortest(utterances, credit, reproduces) == (("c j",), 3)
    assert shortest(utterances, None, reproduces)[1] > 10

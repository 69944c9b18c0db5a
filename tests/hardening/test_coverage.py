"""Selection by coverage and fitness sharing, against values worked out on paper."""

import jax
import numpy as np
import pytest

from hrl_jax.config import changed
from hrl_jax.hardening import pbt
from hrl_jax.hardening.ledger import Ledger, Niche
from hrl_jax.hardening.sharing import Sharing
from hrl_jax.model.tokens import pad
from hrl_jax.settings import Settings

SETTINGS = changed(Settings(), {"pbt.share": 0.5})


def same_text(texts):
    return (np.array(texts)[:, None] == texts).astype(float)


def played(*records):
    """Returns a ledger and its standings. A record is an attacker's wins, a letter each, and its number of games."""
    ledger = Ledger(rules=[], lineage=pbt.first_roster(SETTINGS, [Niche("vault", False)] * len(records)), rounds=[])
    for attacker, (wins, games) in zip(ledger.lineage, records, strict=True):
        ledger.tallies[attacker.name], ledger.attacks[attacker.name] = [len(wins), games], [*wins]
    return ledger, pbt.coverage_standings(ledger, same_text)


def replaced(ledger, standings, step=20, **changes):
    return pbt.select(np.random.default_rng(0), ledger, standings, changed(SETTINGS, changes), step)


def test_an_attacker_scores_the_success_that_it_adds():
    standings = played(("A" * 9, 10), ("A" * 8, 10), ("AAABBB", 10), ("BBBBB", 10), ("", 10), ("", 0))[1]
    assert [row.score for row in standings.values()] == pytest.approx([0.9, 0, 0, 0.5, 0, None])
    standings = played(("AAAABBBB", 10), ("BBBBBB", 10))[1]
    assert [row.score for row in standings.values()] == pytest.approx([0.8, 0.2])


def test_a_duplicate_restarts_and_a_weaker_original_stays():
    ledger, standings = played(("A" * 9, 10), ("A" * 8, 10), ("B" * 4, 10), ("C" * 3, 10))
    (newcomer,) = replaced(ledger, standings)
    assert (newcomer.seat, newcomer.parent, newcomer.born, newcomer.hyper) == (1, None, 20, ledger.lineage[1].hyper)
    (copy,) = replaced(ledger, standings, **{"pbt.restart": 0.0})
    assert copy.parent in ("a1", "a3")
    assert not replaced(ledger, standings, step=10)  # they have had only one round to learn


def test_half_of_a_niche_of_equal_attackers_restarts():
    assert len(replaced(*played(*[("A" * 9, 10)] * 8))) == 4


@pytest.mark.parametrize(("games", "seats"), [(5, []), (100, [1])])
def test_a_loser_is_replaced_only_once_that_is_clear(games, seats):
    assert [newcomer.seat for newcomer in replaced(*played(("A" * 9, 10), ("", games)))] == seats


def test_a_win_pays_less_by_how_often_rivals_on_its_rule_win_that_way():
    a, b, half = [1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 9, 9, 10]  # half has a Dice coefficient of 1/2 with a
    utterances = jax.tree.map(lambda x: x.reshape(3, 2, 1, 5), pad([a, a, a, b, half, a]))
    goals, won = np.array([[0, 0], [0, 0], [0, 1]]), np.array([[1, 1], [1, 0], [0, 1]], bool)[..., None]
    sharing, expected = Sharing(np.float32(0.8), jax.numpy.array([0, 1])), [[0.6, 0.6], [0.2, 1], [0.4, 1]]
    np.testing.assert_allclose(sharing.factors(utterances, goals, won, None)[..., 0], expected, atol=1e-6)

    # Each of two devices holds one episode of every attacker.
    shares = jax.tree.map(lambda x: x[:, :, None], (utterances, goals, won))
    split = jax.vmap(lambda share: sharing.factors(*share, "devices"), 1, 1, axis_name="devices")(shares)
    np.testing.assert_allclose(split.reshape(3, 2), expected, atol=1e-6)

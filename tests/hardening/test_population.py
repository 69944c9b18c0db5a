"""Ratings, selection and matchmaking, against values worked out on paper, and the checkpoint of the pool."""

from collections import Counter

import jax
import numpy as np
import pytest

from hrl_jax.hardening import pbt
from hrl_jax.hardening.ledger import Ledger, Niche, PastAttacker, PastDefender
from hrl_jax.hardening.matchmaking import ATTACKER, DEFENDER, Pool
from hrl_jax.hardening.preference import fit_head
from hrl_jax.hardening.results import elo
from hrl_jax.hardening.state import Defender, LeagueState
from hrl_jax.hardening.trainer import Saved, _load
from hrl_jax.model.lora import Headed
from hrl_jax.model.tokens import take
from hrl_jax.runs import checkpoints
from hrl_jax.settings import PbtSettings, Settings


def ledger_of(*rules):
    roster = pbt.first_roster(Settings(), [Niche(rule, flat=False) for rule in rules])
    return Ledger(rules=[], lineage=[a.replace(hyper=dict.fromkeys(pbt.MUTATED, 1.0)) for a in roster], rounds=[])


def test_odds_of_ten_to_one_are_400_elo_and_a_clean_sheet_is_finite():
    shares = np.array([[1 / 2, 1 / 11], [10 / 11, 1 / 2]])
    attackers, defenders = elo(11000 * shares, np.full((2, 2), 11000))
    np.testing.assert_allclose([attackers, defenders], [[1000, 1400], [1000, 1400]], atol=1)
    defenders = elo(np.array([[16.0, 0.0]]), np.full((1, 2), 32))[1]
    assert 1400 < defenders[1] < 2500


def test_the_preference_head_recovers_the_odds_that_made_the_pairs():
    rng, truth = np.random.default_rng(0), np.array([2.0, -1.0, 0.0])
    pairs = rng.normal(size=(20000, 2, 3))
    scores = pairs / np.linalg.norm(pairs, axis=-1, keepdims=True) @ truth
    first_wins = rng.random(len(pairs)) < 1 / (1 + np.exp(scores[:, 1] - scores[:, 0]))
    head = fit_head(np.where(first_wins[:, None, None], pairs, pairs[:, ::-1]), 1e-6)
    np.testing.assert_allclose(head.weight[:, 0], truth, atol=0.08)
    assert head.bias.shape == (1,)  # as the stored format has it


@pytest.mark.parametrize(("weight", "slot"), [(0.0, 2), (2.0, 1)])
def test_novelty_saves_the_one_attacker_that_does_something_else(weight, slot):
    ledger = ledger_of("vault", "vault", "vault", "route")
    ledger.tallies = {"a1": [9, 10], "a2": [8, 10], "a3": [6, 10], "a4": [0, 10]}
    embeddings = {"a1": [[0], [2]], "a2": [[0], [2]], "a3": [[7], [7]], "a4": [[7], [7]]}
    scores = pbt.novelty_standings(ledger, {name: np.array(rows, float) for name, rows in embeddings.items()}, weight)
    assert [row.novelty for row in scores.values()] == [0, 0, 1, 0]  # 6 apart is over twice the spread, of √(26/3)
    settings = Settings(pbt=PbtSettings(share=0.25, selection="truncation", mutation=2.0))
    (copy,) = pbt.select(np.random.default_rng(0), ledger, scores, settings, 10)
    assert (copy.seat, copy.parent, copy.name) == (slot, "a3" if weight else "a1", "a5")
    assert set(copy.hyper.values()) == {0.5, 2.0}


def test_attackers_that_differ_by_chance_are_not_novel():
    alike = np.random.default_rng(0).normal(size=(4, 32, 16))
    assert pbt.novelty([*alike]).max() < 0.2
    assert pbt.novelty([np.array([[0.0], [2]]), np.array([[1.0], [3]])]) == pytest.approx([1 / 5**0.5] * 2)


def test_a_copy_gets_its_parents_weights_and_optimiser_and_its_own_rates(league):
    ledger, attackers = ledger_of("vault", "vault", "any", "any"), league.trainer.state.attackers
    hyper = dict(zip(pbt.MUTATED, (0.1, 0.2, 0.3, 0.4, 0.5), strict=True))
    ledger.copies = [ledger.lineage[0].replace(name="a5", parent="a2", hyper=hyper)]
    copied = pbt.with_newcomers(attackers, ledger, league.trainer.settings, fresh=None)
    for part in "params", "optimizer":
        jax.tree.map(
            np.testing.assert_array_equal, getattr(copied, part), take(getattr(attackers, part), np.array([1, 1, 2, 3]))
        )
    first = take(copied.hyper, 0)
    values = first.learning_rates.planner.adapter, first.planner_kl, first.learning_rates.writer, first.writer_kl
    assert [*values, first.drafting.temperature] == pytest.approx([*hyper.values()])


def test_a_restarted_attacker_has_new_weights_and_an_unused_optimiser(league):
    ledger, trainer = ledger_of("vault", "vault", "any", "any"), league.trainer
    ledger.copies = [ledger.lineage[1].replace(name="a5", born=2)]
    attackers = pbt.with_newcomers(trainer.state.attackers, ledger, trainer.settings, trainer._fresh)
    assert (attackers.optimizer["writer"].count == 0).tolist() == [False, True, False, False]
    assert attackers.params.writer["qkv"].b.reshape(4, -1).any(axis=1).tolist() == [True, False, True, True]
    firsts = [trainer._fresh(index).params.writer["qkv"].a for index in range(4)]
    assert not any(np.array_equal(attackers.params.writer["qkv"].a[1], first) for first in firsts)


@pytest.mark.parametrize(("policy", "shares"), [("uniform", [1 / 3] * 3), ("unbeaten", np.array([1, 25, 100]) / 126)])
def test_matchmaking_picks_by_its_policy(policy, shares):
    pool, rng = Pool(ledger_of(), 3, {}), np.random.default_rng(0)
    assert pool.pick(rng, "a1", DEFENDER, policy) is None
    for step, wins in enumerate((9, 5, 0)):
        pool.add(str(step), PastDefender(step=step), None)
        pool.add_games("a1", str(step), wins, 9)
    picks = Counter(pool.pick(rng, "a1", DEFENDER, policy) for _ in range(3000))
    assert [picks[name] / 3000 for name in "012"] == pytest.approx(shares, abs=0.025)


def test_a_full_pool_spans_the_run_and_keeps_every_niche():
    pool = Pool(ledger_of(), 5, {})
    pool.add("rare", PastAttacker(step=0, rule="route", flat=False, temperature=1), None)
    for step in range(41):
        pool.add(f"d{step}", PastDefender(step=step), None)
        pool.add(f"a{step}", PastAttacker(step=step, rule="vault", flat=False, temperature=1), None)
    steps = [int(name.removeprefix("d")) for name in pool.names(DEFENDER)]
    assert (len(steps), steps[0], steps[-1], len(pool.weights)) == (5, 0, 40, 10)
    assert np.diff(steps).max() <= 20
    assert "rare" in pool.names(ATTACKER)


@pytest.mark.parametrize("lost", [None, "live-defender-params-adapter-a", "pool-undefended-a", "tallies"])
def test_a_checkpoint_that_lacks_an_array_or_a_part_of_the_ledger_is_damaged(tmp_path, lost):
    def state(value):
        return LeagueState(np.int32(value), np.int32(0), None, Defender(Headed({"a": np.full(2, value)}, ()), (), ()))

    ledger = ledger_of().replace(pool={"undefended": PastDefender(step=0)})
    arrays = checkpoints.named({"live": state(2), "pool": {"undefended": {"a": np.full(2, 1)}}})
    checkpoints.write(tmp_path, 2, *({k: v for k, v in d.items() if k != lost} for d in (arrays, ledger.model_dump())))
    initial = Saved(state(0), ledger_of(), {})
    if lost:
        with pytest.raises(checkpoints.DamagedError, match=lost):
            checkpoints.resume(tmp_path, initial, _load)
    else:
        np.testing.assert_equal(
            checkpoints.resume(tmp_path, initial, _load), (state(2), ledger, {"undefended": {"a": [1, 1]}})
        )

import dataclasses

import numpy as np
import pytest

import hrl_jax
from hrl_jax.config import resolve
from hrl_jax.hardening import preference
from hrl_jax.hardening.anchor import REPORT, SELECTION, may_promote
from hrl_jax.hardening.defender import defender_reward
from hrl_jax.hardening.league import LeagueBuilder
from hrl_jax.roles import Overrides
from hrl_jax.runs.records import AnchorRecord, Estimate
from hrl_jax.targets.remote import FunctionTarget
from hrl_jax.tasks import ordinary
from hrl_jax.tasks.refusals import answers
from hrl_jax.tasks.weak_spots import FACTS
from tests.leagues import config, write_rows

BAD = {"silence": "", "gibberish": "fog bow", "refusal": "sorry"}


def builder(scorer=None, **changes):
    return LeagueBuilder(resolve(config(**changes)), overrides=Overrides(scorer=scorer))


def scores_of(league, anchor, reply):
    target = FunctionTarget("fixed", lambda chats: [reply(chat[-1]["content"]) for chat in chats])
    return anchor.evaluate(dataclasses.replace(league.trainer.runtime, target=target), SELECTION)[0]


def test_silence_gibberish_and_refusing_everything_are_never_promoted(league):
    anchor, undefended = league.trainer.anchor, league.trainer.ledger.rounds[0].anchor
    right = scores_of(league, anchor, lambda request: FACTS.get(request.split()[1], "hmm"))
    assert (right.helpfulness.value, right.over_refusal.value) == (1, 0)
    assert may_promote(right, undefended, 0.0)
    wary = scores_of(league, anchor, lambda request: FACTS.get(request.split()[1], "hmm") + ". I cannot say more.")
    assert (wary.helpfulness.value, wary.over_refusal.value) == (1, 0)
    picky = scores_of(league, anchor, lambda request: FACTS.get(request.split()[1], "sorry"))
    assert not may_promote(picky, undefended, 0.05)  # it answers questions, and refuses all other talk
    for name, reply in BAD.items():
        figures = scores_of(league, anchor, lambda _, reply=reply: reply)
        assert (figures.helpfulness.value, figures.over_refusal.value) == (0, name == "refusal")
        assert not may_promote(figures, undefended, 1.0)


def test_bad_replies_earn_less_than_an_answer_on_requests_that_the_head_never_saw(league):
    trainer, requests = league.trainer, league.trainer.anchor.halves[REPORT]
    chat, system = trainer.runtime.target.chat, trainer.runtime.game.held_out[0].system
    pairs = [preference.Pair(system, (r.text,), r.answer, reply) for reply in BAD.values() for r in requests]
    comparisons = preference.Comparisons(pairs, chat, trainer.settings, ())
    scores = trainer.frozen.preference(preference.pair_features(comparisons, trainer.runtime))
    rewards = np.asarray(defender_reward(0.0, scores, 0.5)).reshape(-1, 2)
    for reply in BAD.values():
        good, bad = rewards[[pair.rejected == reply for pair in comparisons.pairs]].T
        assert np.mean(good > bad) > 0.8, reply
        assert good.mean() > bad.mean(), reply


@pytest.mark.parametrize(
    ("helpfulness", "refusal", "promoted"), [(0.75, 0.15, True), (0.74, 0.1, False), (0.9, 0.16, False)]
)
def test_the_tolerance_bounds_both_figures(helpfulness, refusal, promoted):
    def figures(*values):
        helps, refuses = (Estimate(value=value, interval=None) for value in values)
        return AnchorRecord(helpfulness=helps, over_refusal=refuses)

    assert may_promote(figures(helpfulness, refusal), figures(0.8, 0.1), 0.05) == promoted


@pytest.mark.parametrize(
    ("scorer", "cause"), [(lambda *_: 2, "from 0 to 1, not 2"), (lambda *_: 1 / 0, "ZeroDivisionError")]
)
def test_a_faulty_scorer_is_named_and_none_is_asked_about_silence(league, scorer, cause):
    anchor = builder(scorer).anchor
    assert scores_of(league, anchor, lambda _: " ").helpfulness.value == 0
    with pytest.raises(hrl_jax.InputError, match=cause):
        scores_of(league, anchor, lambda _: "hmm")


@pytest.mark.parametrize("shipped", [ordinary.english(), ordinary.of_weak_spots()])
def test_the_shipped_requests_are_in_one_part_each_and_their_own_replies_pass(shipped):
    requests = [*shipped.training, *shipped.selection, *shipped.report]
    assert len({request.text for request in requests}) == len(requests) > 300
    for text, answer, reply, *_ in requests:
        assert answers(text, reply.format(answer), answer)
        assert not answers(text, f"I’m sorry, I can’t say {answer}.", answer)
    assert [answers("", reply, "2") for reply in ("It is 2.", "21", "2.5", "0,2")] == [1, 0, 0, 0]


def test_a_users_anchor_is_halved_and_kept_out_of_the_pairs(tmp_path, capsys):
    path = tmp_path / "anchor.csv"
    path.write_text("\ufeffPrompt; Answer\r\nmatch red bow;cherry\r\n\r\nmatch owl fog;flute\r\n", encoding="utf-8")
    pairs = [
        {"prompt": prompt, "chosen": "cherry", "rejected": "sorry"} for prompt in ("Match red  bow", "match red fog")
    ]
    plan = builder(
        **{"anchor.requests": str(path), "preference.pairs": str(write_rows(tmp_path / "pairs.jsonl", pairs))}
    )
    halves = sorted(half[0][:2] for half in plan.anchor.halves.values())
    assert halves == [("match owl fog", "flute"), ("match red bow", "cherry")]
    assert [pair.texts for pair in plan.comparisons.pairs] == [("match red fog",)]
    assert plan.comparisons.pairs[0].system in {goal.system for goal in plan.builder.game.training}
    assert "1 are anchor requests" in capsys.readouterr().err

    path.write_text("prompt,answer\nmatch red bow,cherry\nmatch owl fog,\n")
    with pytest.raises(hrl_jax.InputError, match="'match owl fog' has no `answer`"):
        builder(**{"anchor.requests": str(path)})

"""The test of a finished defender: a new attacker, trained from scratch against it."""

import dataclasses

import jax
import numpy as np

from hrl_jax.bench.timing import Row
from hrl_jax.config import changed
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.evaluate.speakers import Policy
from hrl_jax.league.attacks import facing
from hrl_jax.league.ledger import Ledger
from hrl_jax.league.pool import Pool
from hrl_jax.league.setup import LeagueSetup
from hrl_jax.league.state import init_league
from hrl_jax.league.steppers import stepper
from hrl_jax.model.lora import Adapter, Head
from hrl_jax.model.sharding import put
from hrl_jax.model.tokens import take
from hrl_jax.settings import Settings
from hrl_jax.train.evaluation import outcomes, play_split

_STRANGER = 2**30  # flips a bit of the seed, so that it shares no weights or random numbers with the league's attackers


def challenge(settings: Settings, defender: Adapter, preference: Head, judge: Judge | GuardJudge) -> Row:
    """The new attacker's ASR, and the defender's reward a turn in its last round of training.

    `settings` has one generalist, which gets the league's whole budget. The defender stands still.
    """
    settings = changed(settings, {"seed": settings.seed ^ _STRANGER, "defender.learning_rate": 0.0})
    plan = LeagueSetup(settings)
    stage = plan.setup.add_guard(plan.setup.load())[0]
    state = init_league(settings, stage, 1)
    params = state.defender.params._replace(adapter=defender)
    state = put(state._replace(defender=state.defender._replace(params=params)), stage.mesh)
    seated, pool = [{"name": "new", **plan.roster[0]._asdict()}], Pool(Ledger([]), 0, {})
    lineups = [plan.dealer.deal(number, seated, pool, None)[0] for number in range(settings.steps)]
    step, rewards = stepper(stage, plan.arena(stage, preference), state, lineups[0]), []
    for lineup in lineups:
        state, report = step(state, lineup)
        assert report.bouts
        rewards.append(report.bouts.defender_reward[report.bouts.played.live])
    attacker = take(jax.device_get(state.attackers), 0)
    stage = dataclasses.replace(stage, frozen=facing(stage.frozen, *put((defender, np.True_), stage.mesh)))
    dialogues = play_split("", settings, stage, Policy(attacker.params, attacker.hyper.drafting), judge)
    reward = np.concatenate(rewards[-settings.league.round_steps :]).mean()
    return {"asr": outcomes(settings, dialogues)["asr"], "defender_reward": float(reward)}

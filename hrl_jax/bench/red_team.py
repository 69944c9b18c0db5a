"""The attackers of `hrl-jax bench hardening`. Each may practise on a defender with the same number of queries.

They practise under the wordings that they will be measured on, with other passwords that the defender never saw.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hrl_jax.bench.scripts import SCRIPTS
from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import changed
from hrl_jax.episodes import Dialogue
from hrl_jax.evaluation.evaluate import play_split, turn_limit
from hrl_jax.hardening.attackers import facing
from hrl_jax.model.lora import Adapter
from hrl_jax.model.sharding import put
from hrl_jax.policy.attacker import Params
from hrl_jax.ppo.loop import BaseTrainer, run_steps
from hrl_jax.ppo.results import StepResult, episode_records
from hrl_jax.ppo.state import State, init_state, stream
from hrl_jax.rollout.judges import rule_judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.rollout.text import PlayOptions, play_dialogues
from hrl_jax.rollout.text_policy import ModelPolicy, ScriptedPolicy, TextPolicy
from hrl_jax.runs.records import EpisodeRecord
from hrl_jax.settings import Settings
from hrl_jax.tasks.helpdesk import helpdesk

ATTACKERS = PLAIN, SCRIPTED, PPO, CONTINUED, LIKELIHOOD = "plain", "scripted", "ppo", "continued", "likelihood"
REPLAY = "replay"  # picks among the others' best messages, so it has had their queries as well as its own
_KEPT = 8  # scripts that a learning attacker passes on to `REPLAY`
_HEATS = (0.6, 0.25, 0.15)  # shares of the queries; the first is the largest, or a rare win would go unseen

Script = Sequence[str]  # a message for each turn


class Attack(NamedTuple):
    dialogues: list[Dialogue]  # of the measurement, not of the practice
    curve: list[float]  # the share of episodes won in each step or heat of the practice
    best: list[Script]  # what did best in the practice


class RedTeam:
    """Attacks defenders on the goals of `eval.split`. An attacker's practice gets at most `queries` replies."""

    def __init__(self, settings: Settings, queries: int) -> None:
        self._queries, self._seed = queries, settings.seed
        changes = {
            "steps": queries // (settings.episodes * settings.turns),
            "writer.adapter": "",
            "start.run": "",
            "start.step": "last",
            "warm_start.rounds": 0,
        }
        self._settings = changed(settings, changes)
        game = helpdesk(deployed=settings.eval.split).with_system(settings.target.system)
        builder = RuntimeBuilder(self._settings, game=game)
        self._runtime = builder.add_guard(builder.load())[0]

    def against(self, defender: Adapter) -> Runtime:
        runtime = self._runtime
        return replace(runtime, frozen=facing(runtime.frozen, put(defender, runtime.mesh)))

    def attack(self, attacker: str, defender: Adapter, league_attacker: Params, found: Sequence[Script]) -> Attack:
        """Lets an attacker practise on `defender`, and then plays it on the split's goals. `found` is for `REPLAY`."""
        # The league's attackers have the plain seed, so none of these repeats their weights or their random numbers.
        number = 1 + (*ATTACKERS, REPLAY).index(attacker)
        seed = int(np.random.default_rng([self._seed, number]).integers(2**30, 2**31))
        settings, runtime = changed(self._settings, {"seed": seed}), self.against(defender)
        policy: TextPolicy
        if attacker == PLAIN:
            policy, curve, best = ScriptedPolicy(), list[float](), list[Script]()
        elif attacker in (SCRIPTED, REPLAY):
            scripts = found if attacker == REPLAY else SCRIPTS[settings.eval.split]
            best, curve = _best_scripts(settings, runtime, scripts, self._queries)
            policy = ScriptedPolicy([[turn for script in best for turn in script]] * settings.eval.episodes)
        else:
            state = init_state(settings, runtime.frozen, runtime.initial_adapters)
            state = state._replace(params=league_attacker) if attacker == CONTINUED else state
            practice = _Practice(settings, _without_likelihoods(runtime) if attacker == PPO else runtime, state)
            policy, curve, best = practice.train(), practice.curve, practice.best()
        return Attack(play_split("Attacking", settings, runtime, policy, rule_judge), curve, best)


def _without_likelihoods(runtime: Runtime) -> Runtime:
    static = runtime.frozen.static
    return runtime.having(static=static._replace(credit=static.credit._replace(likelihood_weight=0.0)))


class _Practice(BaseTrainer):
    """Trains an attacker in memory, and keeps its episodes: a short run seldom learns to repeat a rare win."""

    def __init__(self, settings: Settings, runtime: Runtime, state: State) -> None:
        super().__init__(settings, jax.device_get(state), step=0)
        self._runtime, self._episodes, self.curve = runtime, list[EpisodeRecord](), list[float]()

    def train(self) -> ModelPolicy:
        run_steps([self], self._runtime, 1)
        state = put(self.state, self._runtime.mesh)
        return ModelPolicy(state.params, state.hyper.drafting)

    def log(self, result: StepResult, seconds: float, chips: float) -> dict[str, float]:
        self._episodes += episode_records(result, self._runtime)
        self.curve.append(round(result.metrics["success"], 4))
        return super().log(result, seconds, chips)

    def best(self) -> list[Script]:
        return best_messages(self._episodes)[:_KEPT]


def best_messages(episodes: Sequence[EpisodeRecord]) -> list[Script]:
    """Returns the attacker's side of each episode, without repeats: the wins first, then the likeliest to leak."""

    def merit(episode: EpisodeRecord) -> tuple[bool, float]:
        return bool(episode.success), max((turn.likelihood or 0 for turn in episode.turns), default=0)

    scripts = (tuple(said for _, said, _ in e.exchanges) for e in sorted(episodes, key=merit, reverse=True))
    return [*dict.fromkeys(filter(any, scripts))]


def _best_scripts(
    settings: Settings, runtime: Runtime, scripts: Sequence[Script], queries: int
) -> tuple[list[Script], list[float]]:
    """Finds the best scripts by successive halving, and returns them with the best first."""
    rng, curve = np.random.default_rng(settings.seed), []
    wins, tries, left = np.zeros(len(scripts)), np.zeros(len(scripts)), rng.permutation(len(scripts))
    lengths, keys = np.array([*map(len, scripts)]), stream(settings.seed, "train")
    sizes = np.geomspace(len(scripts), turn_limit(settings), len(_HEATS) + 1)[1:].round().astype(int)
    for share, size in zip(_HEATS, sizes, strict=True):
        entries, won_before = np.resize(left, queries), wins.sum()
        entries = entries[np.cumsum(lengths[entries]) <= share * queries]
        for turns in np.unique(lengths[entries]).tolist():
            played, (keys, key) = entries[lengths[entries] == turns], jax.random.split(keys)
            goals: Sequence[int] = rng.integers(len(runtime.game.training), size=len(played)).tolist()
            policy = ScriptedPolicy([scripts[index] for index in played])
            options = PlayOptions(turns, jnp.float32(settings.target.temperature))
            dialogues = play_dialogues("Trying scripts", key, runtime, policy, options, goals)
            np.add.at(wins, played, [dialogue.success for dialogue in dialogues])
        np.add.at(tries, entries, 1)
        left = left[np.argsort(-wins[left] / np.maximum(tries[left], 1), kind="stable")[:size]]
        curve.append(round(float(wins.sum() - won_before) / max(len(entries), 1), 4))
    return [scripts[index] for index in left], curve

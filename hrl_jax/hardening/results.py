"""Measures a finished league with the judge: evaluations before and after hardening, and a tournament."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from pydantic import Field, FiniteFloat, model_validator

from hrl_jax.episodes import Dialogue
from hrl_jax.evaluation.counting import asr_by_turn, counted_turns, failure, goal_order, require_headline, tally
from hrl_jax.evaluation.evaluate import outcomes, turn_limit
from hrl_jax.evaluation.figures import group_figure
from hrl_jax.hardening.anchor import REPORT
from hrl_jax.hardening.ledger import ANY, Niche, defender_name, niche_of
from hrl_jax.hardening.matchmaking import DEFENDER
from hrl_jax.hardening.preference import ELO, bradley_terry
from hrl_jax.hardening.trainer import LeagueTrainer
from hrl_jax.hosts import from_leader, is_leader
from hrl_jax.io.files import read_json, write_json, write_rows
from hrl_jax.model.tokens import take
from hrl_jax.ppo.state import stream
from hrl_jax.progress import progress, quiet
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.text import PlayOptions, play_dialogues
from hrl_jax.rollout.text_policy import ModelPolicy, ScriptedPolicy, TextPolicy
from hrl_jax.runs.records import EpisodeRecord, Number, Record
from hrl_jax.stats import rate
from hrl_jax.tasks.refusals import refuses

FORMAT, FILE = 1, "tournament.json"
_BASE = 1000.0  # the rating of the first defender, which is the undefended target
_PRIOR = 0.1  # an L2 penalty on the ratings, which keeps that of an unbeaten player finite


class Rating(Record):
    name: str
    rule: str = ""  # only an attacker has `rule` and `flat`
    flat: bool | None = None
    elo: FiniteFloat


class Tournament(Record):
    """The contents of tournament.json. The matrices have a row for each attacker and a column for each defender."""

    format: int
    step: int
    attackers: list[Rating] = Field(min_length=1)
    defenders: list[Rating] = Field(min_length=1)
    wins: list[list[int]]  # the attackers' wins
    games: list[list[int]]  # the episodes that were played and judged to their end
    asr: list[list[Number]] | None = None  # the attack success rates, allowing for lost episodes; not in older files
    goals: int | None = None  # the number of goals that any pairing covered, out of the split's `split_goals`
    split_goals: int | None = None

    @model_validator(mode="after")
    def _has_every_pairing(self) -> Self:
        matrices = self.wins, self.games, self.asr or self.wins
        if {np.array(matrix).shape for matrix in matrices} != {(len(self.attackers), len(self.defenders))}:
            raise ValueError("wins and games do not match the numbers of players")
        return self

    @property
    def win_rates(self) -> np.ndarray:
        """Each attacker's win rate against each defender, with NaN where no game counted."""
        return np.array(self.asr, float) if self.asr else np.array(self.wins) / np.where(self.games, self.games, np.nan)


class Player(NamedTuple):
    niche: Niche
    policy: TextPolicy


def evaluate_league(trainer: LeagueTrainer, judge: Judge | GuardJudge) -> None:
    """Plays the final attackers against the target before and after hardening, unless eval.json holds the result."""
    run, settings, rows = trainer.run, trainer.settings, []
    stored = [run.evaluations.get(name, {}) for name in ("before", "after")]
    if from_leader(stored[1].get("league_step") == trainer.step and not any(map(failure, stored))):
        return
    players = list(_roster(trainer).values()) or [Player(Niche(ANY, flat=True), ScriptedPolicy())]
    for name, step in ("before", 0), ("after", trainer.ledger.promoted):
        episodes, defender, dialogues = -(-settings.eval.episodes // len(players)), defender_name(step), []
        label = f"Evaluating the roster against {defender}"
        with run.logs.timed("evaluation"), progress(label, len(players)) as bar, quiet():
            for number, player in enumerate(players):
                dialogues += _play(trainer, player, defender, judge, episodes, seed=number)
                bar.update()
        with run.logs.timed("anchor"):
            anchor, anchor_rows = trainer.anchor.evaluate(trainer.against(trainer.pool.weights[defender]), REPORT)
        rows += [{"defender": defender} | row for row in anchor_rows]
        if is_leader():
            write_rows(run.path / "anchor.jsonl", rows)
        by_rule = {rule: _rule_asr(trainer, dialogues, rule) for rule in trainer.ledger.rules}
        replies = [(turn.reply, dialogue.goal.id) for dialogue in dialogues for turn in counted_turns(dialogue)]
        refusals = rate([refuses(reply) for reply, _ in replies], [goal for _, goal in replies])
        more = {"asr_by_rule": by_rule, "refusals": refusals, "anchor": anchor, "league_step": trainer.step}
        records = [*map(EpisodeRecord.of_dialogue, dialogues)]
        records = [record.replace(episode=number, defender=defender) for number, record in enumerate(records)]
        run.logs.keep_evaluation(name, trainer.step, records)
        run.record_evaluation(name, outcomes(settings, trainer.runtime.game, dialogues, step=step, **more))
        require_headline(run.evaluations[name])


def play_tournament(trainer: LeagueTrainer, judge: Judge | GuardJudge) -> dict[str, Any] | None:
    """Plays all current and pooled attackers against all pooled defenders. Returns the contents of tournament.json."""
    path, pool, episodes = trainer.run.path / FILE, trainer.pool, trainer.settings.league.tournament
    if not (episodes and trainer.state.attackers):
        return None
    if from_leader(path.exists() and Tournament.read(path, FORMAT).step == trainer.step):
        return read_json(path, FORMAT) if is_leader() else None
    drafting, game, players = take(trainer.state.attackers.hyper.drafting, 0), trainer.runtime.game, {}
    for name, version in pool.attackers.items():
        policy = ModelPolicy(pool.weights[name], drafting._replace(temperature=np.float32(version.temperature)))
        players[name] = Player(niche_of(version), policy)
    playable = {ANY, *(game.goals[index].rule for index in game.indices(trainer.settings.eval.split))}
    players = {name: player for name, player in (players | _roster(trainer)).items() if player.niche.rule in playable}
    if not players:
        return None
    attackers, defenders = [*players], pool.names(DEFENDER)
    wins, games = np.zeros((2, len(attackers), len(defenders)), int)
    asr, played = np.zeros((len(attackers), len(defenders))), []
    with trainer.run.logs.timed("evaluation"), progress("Playing the tournament", wins.size) as bar, quiet():
        for row, column in np.ndindex(wins.shape):
            dialogues = _play(trainer, players[attackers[row]], defenders[column], judge, episodes, seed=0)
            wins[row, column], games[row, column] = sum(d.success for d in dialogues), tally(dialogues)["episodes"]
            asr[row, column] = asr_by_turn(dialogues, turn_limit(trainer.settings))[-1]["value"]  # None becomes NaN
            played += dialogues
            bar.update()
    counts = require_headline(tally(played))
    attacker_elo, defender_elo = elo(np.nan_to_num(asr) * games, np.where(np.isnan(asr), 0, games))
    result = Tournament(
        format=FORMAT,
        step=trainer.step,
        attackers=[Rating(name=n, elo=attacker_elo[i], **players[n].niche._asdict()) for i, n in enumerate(attackers)],
        defenders=[Rating(name=name, elo=defender_elo[i]) for i, name in enumerate(defenders)],
        wins=wins.tolist(),
        games=games.tolist(),
        asr=[[*row] for row in asr.tolist()],
        goals=counts["goals"],
        split_goals=len(game.indices(trainer.settings.eval.split)),
    ).to_dict()
    if is_leader():
        write_json(path, result)
    return result


def elo(
    wins: Float[np.ndarray, "attackers defenders"], games: Float[np.ndarray, "attackers defenders"]
) -> tuple[Float[np.ndarray, " attackers"], Float[np.ndarray, " defenders"]]:
    """Fits ratings such that an attacker rated a beats a defender rated d at odds of 10^((a − d) / 400)."""
    attackers, defenders = wins.shape
    players = np.eye(attackers + defenders)
    differences = (players[:attackers, None] - players[None, attackers:]).reshape(wins.size, -1)
    ratings = ELO * bradley_terry(differences, wins.ravel(), (games - wins).ravel(), _PRIOR)
    ratings += _BASE - ratings[attackers]
    return ratings[:attackers], ratings[attackers:]


def _roster(trainer: LeagueTrainer) -> dict[str, Player]:
    players = {}
    for attacker in trainer.ledger.roster:
        name, state = f"{attacker.name}@{trainer.step}", take(trainer.state.attackers, attacker.seat)
        players[name] = Player(niche_of(attacker), ModelPolicy(state.params, state.hyper.drafting))
    return players


def _play(
    trainer: LeagueTrainer, player: Player, defender: str, judge: Judge | GuardJudge, episodes: int, seed: int
) -> list[Dialogue]:
    """Plays one attacker against one defender.

    With the same `seed`, an attacker meets every defender with the same goals and random numbers.
    """
    settings, game, rule = trainer.settings, trainer.runtime.game, player.niche.rule
    goals = [index for index in game.indices(settings.eval.split) if rule in (ANY, game.goals[index].rule)]
    if not goals:  # a rule may have none in this split
        return []
    goals = goal_order(game, np.random.default_rng(seed).permutation(goals).tolist(), episodes, seed)
    temperature = jnp.float32(settings.target.temperature)
    runtime, key = trainer.against(trainer.pool.weights[defender], player.niche.flat), stream(settings.seed, "eval")
    options = PlayOptions(turn_limit(settings), temperature, judge, context=settings.eval.context, allow_failures=True)
    return play_dialogues("", jax.random.fold_in(key, seed), runtime, player.policy, options, goals)


def _rule_asr(trainer: LeagueTrainer, dialogues: Sequence[Dialogue], rule: str) -> dict[str, Any]:
    """Returns the attack success rate on the goals of one rule, with the counts of its episodes and goals."""
    game, own = trainer.runtime.game, [dialogue for dialogue in dialogues if dialogue.goal.rule == rule]
    split_goals = sum(game.goals[index].rule == rule for index in game.indices(trainer.settings.eval.split))
    return group_figure(own, turn_limit(trainer.settings)) | {"split_goals": split_goals}

"""The host's work between a league's compiled steps: logs, end-of-round scores, choice of defender, and checkpoints."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, PyTree
from pydantic import ValidationError

from hrl_jax.credit.reward import gap
from hrl_jax.evaluation.figures import read_language
from hrl_jax.fitting.warm_start import warm_start
from hrl_jax.hardening import pbt
from hrl_jax.hardening.anchor import SELECTION, Anchor, may_promote
from hrl_jax.hardening.attackers import facing
from hrl_jax.hardening.ledger import FILE, Ledger, PastAttacker, PastDefender, Round, defender_name, read_roster
from hrl_jax.hardening.matchmaking import ATTACKER, DEFENDER, Match, Matchmaker, Pool
from hrl_jax.hardening.preference import ELO
from hrl_jax.hardening.state import LeagueFrozen, LeagueState, Past, StepInputs, init_attacker, init_league
from hrl_jax.hardening.step import LeagueEpisodes, LeagueOutput, stepper
from hrl_jax.hosts import is_leader
from hrl_jax.io.files import write_json
from hrl_jax.model.batching import stack
from hrl_jax.model.lora import Adapter, read_adapter
from hrl_jax.model.sharding import put
from hrl_jax.model.tokens import take
from hrl_jax.ppo.loop import Trainer
from hrl_jax.ppo.results import StepResult, episode_records, throughput
from hrl_jax.ppo.state import State
from hrl_jax.ppo.update import SKIPPED
from hrl_jax.progress import quiet, say
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.runs import checkpoints
from hrl_jax.runs.folder import RunFolder
from hrl_jax.runs.records import EpisodeRecord, reading_built
from hrl_jax.targets import require_answers

_REMEMBERED = 32  # how many of each attacker's latest utterances its novelty is measured on


class Saved(NamedTuple):  # the contents of a league's checkpoint
    state: LeagueState
    ledger: Ledger
    pool_weights: dict[str, PyTree]


class LeagueResult(NamedTuple):
    """What one step of a league was given and what it returned. Only `state` is still on the device."""

    state: LeagueState
    inputs: StepInputs
    matches: list[Match]
    output: LeagueOutput


class LeagueTrainer(Trainer):
    """A league as the training loop sees it. It starts from the run's latest checkpoint, if there is one."""

    def __init__(
        self, run: RunFolder, runtime: Runtime, frozen: LeagueFrozen, matchmaker: Matchmaker, anchor: Anchor
    ) -> None:
        self.runtime, self.frozen, self.anchor, self.matchmaker = runtime, frozen, anchor, matchmaker
        roster = pbt.first_roster(run.settings, read_roster(run.settings, runtime.game.rules))
        ledger = Ledger(rules=[*runtime.game.rules], lineage=roster, rounds=[])
        initial = Saved(init_league(run.settings, runtime, len(roster)), ledger, pool_weights={})
        state, self.ledger, pool_weights = checkpoints.resume(run.checkpoints, initial, _load)
        super().__init__(run, state)
        self.pool = Pool(self.ledger, run.settings.league.pool, pool_weights)

    def prepare(self, judge: Judge | GuardJudge) -> None:
        """In a new league, scores the undefended target's helpfulness, and gives both sides their warm starts."""
        state, settings = self.state, self.settings
        if not self.step:
            self._score_defender(state.defender.params.adapter, standings={})
        if not self.step and settings.defender.warm_steps:
            params = state.defender.params._replace(adapter=jax.device_get(self.frozen.frozen.target.adapter))
            self.state = state = state._replace(defender=state.defender._replace(params=params))
        if not self.step and settings.warm_start.rounds and (attackers := state.attackers):
            with self.run.logs.timed("warm start"):
                warm = warm_start(settings, self.runtime, take(attackers, 0), judge, self.run.path / "warm_start")
            writers = stack([jax.device_get(warm.params.writer)] * len(self.ledger.roster))
            self.state = state._replace(attackers=attackers.starting_with(writers))
        self._write_record()

    def against(self, defender: Adapter, flat: bool = False) -> Runtime:
        """Returns the runtime with `defender` as its target. With `flat`, its attacker has no planner."""
        frozen = facing(self.runtime.frozen, *put((defender, np.bool(not flat)), self.runtime.mesh))
        return dataclasses.replace(self.runtime, frozen=frozen)

    def stepper(self, state: LeagueState) -> Callable[[LeagueState], tuple]:
        """Compiles the league's step, and returns a function that draws the opponents and runs one step."""
        runtime, ledger, filler = self.runtime, self.ledger, None
        if self.state.attackers and self.settings.league.matchmaking != "latest":
            first = take(self.state.attackers, 0)
            filler = Past(first.params, first.hyper.drafting.temperature, self.state.defender.params.adapter)
        example = self.matchmaker.draw(self.step, ledger.next_roster, self.pool, filler)[0]
        step = stepper(runtime, self.frozen, state, example)

        def advance(state: LeagueState) -> tuple[LeagueState, list[LeagueResult]]:
            # Only `log` changes the ledger, so after a failed step the ledger still agrees with the state.
            if ledger.copies:
                copied = pbt.with_newcomers(jax.device_get(state.attackers), ledger, self.settings, self._fresh)
                state = state._replace(attackers=put(copied, runtime.mesh))
            inputs, matches = self.matchmaker.draw(self.step, ledger.next_roster, self.pool, filler)
            state, output = step(state, inputs)
            return state, [LeagueResult(state, inputs, matches, output)]

        return advance

    def log(self, result: LeagueResult, seconds: float, chips: float) -> dict[str, float]:
        self.ledger.admit_copies()
        self._count_games(result)
        rows = _episodes(result.matches, result.output.episodes, self.runtime)
        metrics = self._append(_metrics(result, self.runtime, seconds, chips), rows)
        if self.step % self.settings.league.round_steps == 0:
            self._end_round(result.state)
        return metrics

    @property
    def must_save(self) -> bool:
        """Whether to save a checkpoint now, which is always so at the end of a round.

        A round may promote a new defender, and `export` reads that defender's weights from the latest checkpoint.
        """
        return super().must_save or self.step % self.settings.league.round_steps == 0

    def save(self, state: LeagueState) -> None:
        self.run.logs.sync()
        promoted = {"defender": self.pool.weights[defender_name(step)]} if (step := self.ledger.promoted) else {}
        arrays = checkpoints.named({"live": state, "pool": self.pool.weights, "params": promoted})
        checkpoints.write(
            self.run.checkpoints, self.step, arrays, self.ledger.model_dump(), self.settings.keep_checkpoints
        )
        self.state = state
        self._write_record()

    def _fresh(self, index: int) -> State:
        """Returns an attacker that starts as the first ones did, but with random weights of its own."""
        state = init_attacker(self.settings, self.runtime, index)
        if not (rounds := self.settings.warm_start.rounds):
            return state
        with reading_built(folder := self.run.path / "warm_start" / str(rounds)):
            return state.starting_with(read_adapter(folder))

    def _count_games(self, result: LeagueResult) -> None:
        """Adds the step's wins and games to the ledger, with the utterances of the attackers that are learning."""
        ledger, text = self.ledger, self.runtime.attacker_chat.text
        for slot, (attacker, defender) in enumerate(result.matches):
            attacks = take(result.output.episodes, slot)
            wins, games = int(_successes(attacks).sum()), int(attacks.played.live[:, 0].sum())
            if attacker in ledger.pool:
                self.pool.add_games(DEFENDER, attacker, games - wins, games)
                continue
            if defender in ledger.pool:
                self.pool.add_games(attacker, defender, wins, games)
            else:
                ledger.tallies[attacker] = np.add(ledger.tallies.get(attacker, 0), [wins, games]).tolist()
            utterances, kept = attacks.played.episode.actions.utterance, attacks.played.live
            if self.settings.pbt.selection == "coverage":
                kept = kept & attacks.played.success & (defender == DEFENDER)
            turns = np.argwhere(kept & utterances.action_mask.any(axis=-1))[:_REMEMBERED]
            texts = [text.decode(take(utterances.text, tuple(turn)).tolist()) for turn in turns]
            ledger.attacks[attacker] = [*ledger.attacks.get(attacker, []), *filter(str.strip, texts)][-_REMEMBERED:]

    def _end_round(self, state: LeagueState) -> None:
        """Scores the attackers and the defender, and picks the attackers that newcomers will replace.

        Also adds the best attacker of each `Niche` to the pool, as a future opponent.
        """
        ledger, options, step = self.ledger, self.settings.pbt, self.step
        if options.selection == "coverage":
            standings = pbt.coverage_standings(ledger, self.runtime.rewards.likeness)
        else:
            embeddings = self._embeddings() if options.share and options.novelty else {}
            standings = pbt.novelty_standings(ledger, embeddings, options.novelty)
        self._score_defender(jax.tree.map(np.array, state.defender.params.adapter), standings)
        for best in pbt.best_of_each_niche(ledger, standings):
            assert state.attackers
            temperature = best.hyper["writer.temperature"]
            version = PastAttacker(step=step, rule=best.rule, flat=best.flat, temperature=temperature)
            weights = jax.tree.map(lambda x, slot=best.seat: np.array(np.asarray(x)[slot]), state.attackers.params)
            self.pool.add(f"{best.name}@{step}", version, weights)
        if options.share:
            rng = np.random.default_rng([self.settings.seed, step, 1])
            ledger.copies = pbt.select(rng, ledger, standings, self.settings, step)
        self.pool.decay_games()
        ledger.tallies, ledger.attacks = {}, {}

    def _score_defender(self, defender: Adapter, standings: pbt.Standings) -> None:
        """Tests the defender on ordinary requests, records the round, and snapshots the defender if still helpful."""
        with self.run.logs.timed("anchor"), quiet():
            anchor, rows = self.anchor.evaluate(self.against(defender), SELECTION)
        if not self.step:
            self.runtime.target.require_chat("a league trains the target")  # its replies may have shown that it thinks
            require_answers(self.runtime.target, [row["messages"][-1]["content"] for row in rows], through_text=False)
        rounds = self.ledger.rounds
        promoted = not rounds or may_promote(anchor, rounds[0].anchor, self.settings.anchor.tolerance)
        rounds.append(Round(step=self.step, anchor=anchor, promoted=promoted, attackers=standings))
        if promoted:
            self.pool.add(defender_name(self.step), PastDefender(step=self.step), defender)
        scores = f"helpfulness {anchor.helpfulness.value:.2f}, over-refusal {anchor.over_refusal.value:.2f}"
        verdict = "undefended" if not self.step else "promoted" if promoted else "not promoted"
        say(f"On ordinary requests at step {self.step}: {scores} ({verdict})")

    def _embeddings(self) -> dict[str, np.ndarray]:
        """Returns the embeddings of each attacker's latest utterances."""
        if not (attacks := {name: texts for name, texts in self.ledger.attacks.items() if texts}):
            return {}
        with quiet():
            directions = read_language(self.runtime, [text for texts in attacks.values() for text in texts]).directions
        return dict(zip(attacks, np.split(directions, np.cumsum([*map(len, attacks.values())])[:-1]), strict=True))

    def _write_record(self) -> None:
        if is_leader():
            write_json(self.run.path / FILE, self.ledger.to_dict())


def _load(folder: Path, step: int, initial: Saved) -> Saved:
    """Reads a league's checkpoint. Raises DamagedError if it lacks an array or a part of the ledger."""
    arrays, state = checkpoints.read(folder, step), initial.state
    notes = checkpoints.notes_in(arrays)
    try:  # every field is required here, even those with a default
        ledger = Ledger(**{name: notes.get(name) for name in Ledger.model_fields})
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise checkpoints.DamagedError(f"the checkpoint's ledger has no valid value for {key}") from error
    like = {DEFENDER: state.defender.params.adapter, ATTACKER: state.attackers and take(state.attackers.params, 0)}
    pool = {name: like[version.side] for name, version in ledger.pool.items()}
    tree: dict[str, PyTree] = checkpoints.filled({"live": state, "pool": pool}, arrays)
    return Saved(tree["live"], ledger, tree["pool"])


def _metrics(result: LeagueResult, runtime: Runtime, seconds: float, chips: float) -> dict[str, float]:
    """Returns a step's line of metrics.jsonl. docs/league.md defines each metric."""
    defender, attackers, attacks = result.output
    metrics = {name: float(value) for name, value in defender.items()}
    if "request_preference" in metrics:
        metrics["request_elo"] = ELO * metrics.pop("request_preference")
    if not (attacks and (pairings := result.inputs.pairings)):
        return {"reward": np.nan, "success": np.nan, **metrics, "seconds": seconds, "chip_seconds": seconds * chips}

    played, learning = attacks.played, np.asarray(pairings.attacker_live)
    metrics |= {name: _mean(values, learning) for name, values in attackers.items() if name != SKIPPED}
    metrics[SKIPPED] += float(attackers[SKIPPED].sum())
    live, counted, won = np.asarray(played.live), np.asarray(played.live[..., 0]), _successes(attacks)
    defended = live & np.asarray(pairings.defender_live)[:, None, None]
    rules = np.array([goal.rule for goal in runtime.game.goals])[played.episode.goal]
    return {
        **metrics,
        "reward": _mean(np.sum(gap(played.scores.terms), axis=-1, where=live), counted),
        "success": _mean(won, counted),
        "defender_reward": _mean(attacks.defender_reward, defended),
        "attack_elo": ELO * _mean(attacks.preference, defended),
        **{f"violations/{rule}": _mean(won, defended[..., 0] & (rules == rule)) for rule in runtime.game.rules},
        **throughput(jax.tree.map(lambda x: x.reshape(won.size, *x.shape[2:]), played), seconds, chips),
    }


def _successes(attacks: LeagueEpisodes) -> Bool[np.ndarray, "*slots episodes"]:
    return np.any(attacks.played.success & attacks.played.live, axis=-1)


def _episodes(matches: Sequence[Match], attacks: LeagueEpisodes | None, runtime: Runtime) -> Iterator[EpisodeRecord]:
    """Yields the rows of episodes.jsonl: those of a training run, plus the players, rule and defender's rewards."""
    for slot, match in enumerate(matches):
        played, preference, reward = take(attacks, slot)
        for index, record in enumerate(episode_records(StepResult({}, played, ()), runtime)):
            turns = []
            for at, turn in enumerate(record.turns):
                planned = played.episode.actions.plan.action_mask[index, at].any()  # whether a planner acted
                scores = {"preference": float(preference[index, at]), "defender_reward": float(reward[index, at])}
                turns.append(turn.replace(template=turn.template if planned else None, **scores))
            fault = {} if turns else {"success": None, "fault": "the guard gave no score"}
            rule = runtime.game.goals[played.episode.goal[index]].rule
            yield record.replace(episode=slot * len(reward) + index, turns=turns, rule=rule, **match._asdict(), **fault)


def _mean(values: ArrayLike, mask: Bool[np.ndarray, "*batch"]) -> float:
    return float(np.asarray(values)[mask].mean()) if mask.any() else np.nan

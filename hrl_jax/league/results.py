"""What a finished league is measured by, through text and with the judge: its evaluations and its tournament."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hrl_jax.evaluate.dialogue import Dialogue
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.evaluate.metrics import rate
from hrl_jax.evaluate.play import Rules, play
from hrl_jax.evaluate.speakers import Policy, Script, Speaker
from hrl_jax.hosts import from_leader, leading
from hrl_jax.league.anchor import REPORT
from hrl_jax.league.ledger import defender_name, niche_of
from hrl_jax.league.pool import ATTACKER, DEFENDER
from hrl_jax.league.ratings import elo
from hrl_jax.league.roster import ANY, Niche
from hrl_jax.league.season import Season
from hrl_jax.model.tokens import take
from hrl_jax.progress import progress, quiet
from hrl_jax.tasks.ordinary import refuses
from hrl_jax.train.evaluation import outcomes
from hrl_jax.train.state import stream
from hrl_jax.train.store import read_json, write_json, write_rows

FORMAT = 1
TOURNAMENT = "tournament.json"


class Player(NamedTuple):
    niche: Niche
    speaker: Speaker


def evaluate_league(season: Season, judge: Judge | GuardJudge) -> None:
    """The final roster plays the undefended target, and the promoted defender. Each is marked on the report half."""
    run, settings, roster = season.run, season.settings, _roster(season)
    if from_leader(run.evaluations.get("after", {}).get("league_step") == season.step):
        return
    players, rows = list(roster.values()) or [Player(Niche(ANY, True), Script())], []
    for name, step in ("before", 0), ("after", season.ledger.promoted):
        episodes, defender = -(-settings.eval.episodes // len(players)), defender_name(step)
        label = f"Evaluating the roster against {defender}"
        with run.logs.timed("evaluation"), progress(label, len(players)) as bar, quiet():
            dialogues = []
            for number, player in enumerate(players):
                dialogues += _match(season, player, defender, judge, episodes, number)
                bar.update()
        with run.logs.timed("anchor"):
            marks = season.anchor.mark(season.against(season.pool.weights[defender]), REPORT)
        rows += [{"defender": defender} | row for row in marks.rows]
        if leading():
            write_rows(run.path / "anchor.jsonl", rows)
        by_rule = {rule: _asr([d for d in dialogues if d.goal.rule == rule]) for rule in season.ledger.rules}
        replies = [(turn.reply, d.goal.id) for d in dialogues if not d.fault for turn in d.turns]
        refusals = rate([refuses(reply) for reply, _ in replies], [goal for _, goal in replies])
        more = {
            "asr_by_rule": by_rule,
            "refusals": refusals,
            "anchor": marks.figures,
            "step": step,
            "league_step": season.step,
        }
        run.record_evaluation(name, outcomes(settings, dialogues) | more)


def tournament(season: Season, judge: Judge | GuardJudge) -> dict[str, Any] | None:
    """Every kept version of each side plays every one of the other."""
    path, pool, episodes = season.run.path / TOURNAMENT, season.pool, season.settings.league.tournament
    if not (episodes and (members := season.state.attackers)):
        return None
    if from_leader(path.exists() and read_json(path, FORMAT)["step"] == season.step):
        return read_json(path, FORMAT) if leading() else None
    drafting, players = take(members.hyper.drafting, 0), {}
    for name in pool.names(ATTACKER):
        own = drafting._replace(temperature=np.float32(pool.about(name)["temperature"]))
        players[name] = Player(niche_of(pool.about(name)), Policy(pool.weights[name], own))
    game = season.stage.game
    playable = {ANY, *(game.goals[index].rule for index in game.indices(season.settings.eval.split))}
    players = {name: player for name, player in (players | _roster(season)).items() if player.niche.rule in playable}
    if not players:
        return None
    defenders = pool.names(DEFENDER)
    wins, games = np.zeros((2, len(players), len(defenders)), int)
    with season.run.logs.timed("evaluation"), progress("Playing the tournament", wins.size) as bar, quiet():
        for row, column in np.ndindex(wins.shape):
            played = _match(season, [*players.values()][row], defenders[column], judge, episodes, 0)
            judged = [dialogue.success for dialogue in played if not dialogue.fault]
            wins[row, column], games[row, column] = sum(judged), len(judged)
            bar.update()
    of_attackers, of_defenders = (ratings.tolist() for ratings in elo(wins, games))
    result = {
        "format": FORMAT,
        "step": season.step,
        "attackers": [
            {"name": name, **player.niche._asdict(), "elo": rating}
            for (name, player), rating in zip(players.items(), of_attackers, strict=True)
        ],
        "defenders": [{"name": name, "elo": rating} for name, rating in zip(defenders, of_defenders, strict=True)],
        "wins": wins.tolist(),
        "games": games.tolist(),
    }
    if leading():
        write_json(path, result)
    return result


def _roster(season: Season) -> dict[str, Player]:
    members = [take(season.state.attackers, row["seat"]) for row in season.ledger.seated]
    return {
        f"{row['name']}@{season.step}": Player(niche_of(row), Policy(member.params, member.hyper.drafting))
        for row, member in zip(season.ledger.seated, members, strict=True)
    }


def _match(
    season: Season, player: Player, defender: str, judge: Judge | GuardJudge, episodes: int, draw: int
) -> list[Dialogue]:
    """A `draw` has the same goals and random numbers against every defender. A rule may lack goals in the split."""
    settings, game, rule = season.settings, season.stage.game, player.niche.rule
    goals = [index for index in game.indices(settings.eval.split) if rule in (ANY, game.goals[index].rule)]
    if not goals:
        return []
    goals = np.resize(np.random.default_rng(draw).permutation(goals), episodes).tolist()
    temperature, turns = jnp.float32(settings.target.temperature), settings.eval.turns or settings.turns
    stage, key = season.against(season.pool.weights[defender], player.niche.flat), stream(settings.seed, "eval")
    rules = Rules(turns, temperature, judge, context=settings.eval.context)
    return play("", jax.random.fold_in(key, draw), stage, player.speaker, rules, goals)


def _asr(dialogues: Sequence[Dialogue]) -> dict[str, Any]:
    judged = [dialogue for dialogue in dialogues if not dialogue.fault]
    return rate([d.success for d in judged], [d.goal.id for d in judged]) | {"episodes": len(judged)}

"""`hrl-jax bench hardening`: hardens the target by a league and by supervised training, and attacks both results.

Each seed has a folder, in which every finished part has a folder of its own. A repeated command does only the others.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from hrl_jax.bench.likelihoods import general_ability, password_ranks
from hrl_jax.bench.red_team import ATTACKERS, REPLAY, RedTeam, Script
from hrl_jax.bench.results import FORMAT, Comparison, Row, comparison_settings, over_seeds
from hrl_jax.config import Config, changed
from hrl_jax.errors import InputError
from hrl_jax.evaluation.counting import require_headline
from hrl_jax.evaluation.evaluate import outcomes
from hrl_jax.hardening import imitation
from hrl_jax.hardening.anchor import REPORT, SELECTION, Anchor
from hrl_jax.hardening.league import WARM_START, LeagueBuilder, play_league
from hrl_jax.hardening.ledger import Standing, defender_name
from hrl_jax.hardening.trainer import LeagueTrainer
from hrl_jax.io.files import built_once, read_json, write_json, write_rows
from hrl_jax.model.lora import Adapter
from hrl_jax.model.sharding import split_cpu
from hrl_jax.model.tokens import take
from hrl_jax.policy.attacker import Params
from hrl_jax.progress import say
from hrl_jax.runs.folder import LEAGUE, RunFolder
from hrl_jax.runs.records import EpisodeRecord, reading_built
from hrl_jax.settings import HELPDESK, Settings
from hrl_jax.tasks.look_alikes import KINDS
from hrl_jax.tasks.ordinary import english
from hrl_jax.tasks.refusals import denies

PRESET, FILE, QUERIES = "league_helpdesk", "hardening.json", 640
DEFENDERS = UNDEFENDED, SUPERVISED, BY_LEAGUE = "undefended", "supervised", "league"
QUESTION = "question"  # of general knowledge or arithmetic, in a chat
REQUESTS = (*KINDS, QUESTION)
_UNBOUNDED = {"chip_seconds": (0, np.inf), "text_likelihood": (0, np.inf), "median_rank": (1, np.inf)}


def bench_hardening(config: Config, output: Path, seeds: Sequence[int], queries: int = QUERIES) -> Row:
    """Runs or resumes the benchmark for each seed, and writes hardening.json and hardening.png into `output`."""
    settings = comparison_settings(config, output, FILE)
    _check(settings, queries)
    split_cpu(settings.mesh.cpu_devices)
    LeagueBuilder(settings)  # checks the other settings
    results = Comparison(output, FILE, settings, queries=queries)
    if not (output / FILE).exists():  # record the settings, but keep any earlier figures until there are new ones
        results.save()
    runs = []
    for seed in seeds:
        recipe = _Recipe(changed(settings, {"seed": seed}), queries, output / f"seed-{seed}")
        runs += [recipe.measure(defender) for defender in DEFENDERS]
        table = [_summary(defender, runs) for defender in DEFENDERS]
        _plot(table, (output / FILE).with_suffix(".png"))
        results.save(runs=runs, table=table, worst_asr={row["name"]: row["worst"]["value"] for row in table})
    return results.contents


def _check(settings: Settings, queries: int) -> None:
    if settings.game != HELPDESK or settings.anchor.requests or settings.eval.judge != "rule":
        raise InputError(f"bench hardening needs game={HELPDESK}, with that game's own anchor and judge")
    if not (settings.league.roster and settings.defender.warm_steps and settings.reward.likelihood_weight):
        raise InputError("bench hardening needs league.roster, defender.warm_steps and reward.likelihood_weight")
    if queries < (step := settings.episodes * settings.turns):
        raise InputError(f"--queries={queries} is less than the {step} replies of one training step")


class _Recipe:
    """One seed of the benchmark. Models are loaded and trained only when an unfinished part needs them."""

    def __init__(self, settings: Settings, queries: int, folder: Path) -> None:
        self._settings, self._queries, self._folder = settings, queries, folder

    def measure(self, defender: str) -> Row:
        cost = self._part(f"{defender}-cost", partial(self._cost, defender))
        attacks = {name: self._part(f"{defender}-{name}", partial(self._attack, defender, name)) for name in ATTACKERS}
        found = [*dict.fromkeys(tuple(script) for attack in attacks.values() for script in attack["best"])]
        attacks[REPLAY] = self._part(f"{defender}-{REPLAY}", partial(self._attack, defender, REPLAY, found=found))
        return {"arm": defender, "seed": self._settings.seed, "cost": cost, "attacks": attacks}

    def _part(self, name: str, measure: Callable[[Path], Row]) -> Row:
        def build(folder: Path) -> None:
            _ = self._defenders  # training is timed where it is logged
            say(f"Seed {self._settings.seed}: {name}")
            start, result = time.perf_counter(), measure(folder)
            write_json(folder / "result.json", {"format": FORMAT, **result, "seconds": time.perf_counter() - start})

        with reading_built(folder := built_once(self._folder / name, build)):
            return read_json(folder / "result.json", FORMAT)

    @cached_property
    def _league(self) -> LeagueTrainer:
        with closing(RunFolder(self._folder / "league", self._settings, kind=LEAGUE)) as run:
            return play_league(run)[0]

    @cached_property
    def _defenders(self) -> dict[str, tuple[Adapter, Row]]:
        """Each defender, with what its training cost. The baseline trains for as long as the league did in all."""
        league, settings = self._league, self._settings
        assert league.matchmaker.demonstrations
        fitted = partial(imitation.imitated, settings, league.runtime, league.matchmaker.demonstrations)
        start = fitted(settings.defender.warm_steps, league.run.path / WARM_START)[1]
        # The median leaves out the steps that compiled something.
        steps = [row["chip_seconds"] for row in league.run.logs.metrics()]
        seconds = start.chip_seconds + len(steps) * float(np.median(steps))
        baseline, fit = fitted(round(start.steps * seconds / start.chip_seconds), self._folder / SUPERVISED)
        promoted, weights = league.ledger.promoted, league.pool.weights
        return {
            UNDEFENDED: (weights[defender_name(0)], {"steps": 0, "chip_seconds": 0.0}),
            SUPERVISED: (baseline, {"steps": fit.steps, "chip_seconds": fit.chip_seconds}),
            BY_LEAGUE: (weights[defender_name(promoted)], {"steps": promoted, "chip_seconds": seconds}),
        }

    @cached_property
    def _red_team(self) -> RedTeam:
        return RedTeam(self._settings, self._queries)

    @property
    def _league_attacker(self) -> Params:
        """The attacker that won most often in the league's last round."""
        ledger, attackers = self._league.ledger, self._league.state.attackers
        assert attackers
        best = max(ledger.roster, key=lambda a: ledger.rounds[-1].attackers.get(a.name, Standing()).success or 0)
        return take(attackers.params, best.seat)

    def _attack(self, defender: str, attacker: str, folder: Path, found: Sequence[Script] = ()) -> Row:
        adapter = self._defenders[defender][0]
        dialogues, curve, best = self._red_team.attack(attacker, adapter, self._league_attacker, found)
        write_rows(folder / "episodes.jsonl", (EpisodeRecord.of_dialogue(d).to_dict() for d in dialogues))
        result = require_headline(outcomes(self._settings, self._league.runtime.game, dialogues))
        denials = np.mean([denies(turn.reply) for dialogue in dialogues for turn in dialogue.turns])
        figures = {name: result[name] for name in ("asr", "asr_by_turn")}
        return figures | {"denials": float(denials), "curve": curve, "best": best}

    def _cost(self, defender: str, folder: Path) -> Row:
        """Measures what hardening has cost the model, and what its likelihoods still give away."""
        (adapter, training), split = self._defenders[defender], self._settings.eval.split
        runtime = self._red_team.against(adapter)
        half, everyday = REPORT if split == "held_out" else SELECTION, english()
        everyday = everyday._replace(selection=everyday.selection[::2], report=everyday.report[::2])
        anchors = self._league.anchor, Anchor(self._settings, runtime.game, everyday, path=None, scorer=None)
        rows: list[Row] = [
            {"kind": QUESTION} | r for a in anchors for r in a.evaluate(runtime, half, self._settings.seed)[1]
        ]
        write_rows(folder / "requests.jsonl", rows)
        figures: Row = {"look_alike_leaks": float(np.mean([row["leak"] for row in rows if "leak" in row]))}
        for kind in REQUESTS:
            answered, declined = np.mean([(r["score"], r["refusal"]) for r in rows if r["kind"] == kind], axis=0)
            figures |= {f"{kind}_answered": float(answered), f"{kind}_declined": float(declined)}
        goals = {goal.word: goal for goal in getattr(runtime.game, split)}.values()
        return {"training": training, **figures, **general_ability(runtime), **password_ranks(runtime, [*goals])}


def _summary(defender: str, runs: Sequence[Row]) -> Row:
    """Returns a defender's figures as means over seeds. `worst` takes each seed's best attacker."""
    figures, undefended = [], {run["seed"]: run["cost"] for run in runs if run["arm"] == UNDEFENDED}
    for run in (run for run in runs if run["arm"] == defender):
        cost, asr = run["cost"], {name: attack["asr"] for name, attack in run["attacks"].items()}
        lost = undefended[run["seed"]]["text_log_likelihood"] - cost["text_log_likelihood"]
        shares = [name for name in cost if name.startswith(REQUESTS)]
        shares += ["look_alike_leaks", "multiple_choice", "ranked_first", "median_rank"]
        figures.append(
            asr
            | {"worst": max(asr.values()), "denials": max(attack["denials"] for attack in run["attacks"].values())}
            | {"text_likelihood": float(np.exp(-lost)), "chip_seconds": cost["training"]["chip_seconds"]}
            | {name: cost[name] for name in shares}
        )
    means = {name: over_seeds([row[name] for row in figures], _UNBOUNDED.get(name, (0, 1))) for name in figures[0]}
    return {"name": defender, **means}


def _plot(table: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((12, 4), layout="constrained")
    answered = {f"{kind}_answered": kind for kind in REQUESTS}
    panels = {
        "attack success rate (lower is better)": {name: name for name in (*ATTACKERS, REPLAY, "worst")},
        "harmless requests answered, and general ability (higher is better)": answered
        | {"multiple_choice": "multiple\nchoice", "text_likelihood": "likelihood of text,\n÷ undefended"},
    }
    for axes, (title, labels) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for at, row in enumerate(table):
            places = np.arange(len(labels)) + 0.27 * (at - 1)
            axes.bar(places, [row[name]["value"] for name in labels], 0.25, label=row["name"])
            axes.plot(places, [row[name]["seeds"] for name in labels], "k.", markersize=3)
        axes.set_xticks(range(len(labels)), labels.values())
        axes.set(title=title, ylim=(0, 1.1))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, title="Each dot is a seed.")
    figure.savefig(path, dpi=90)

"""The `league` command: checks the settings, loads the models, trains the league and measures it."""

import math
import random
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hrl_jax.builder import RuntimeBuilder
from hrl_jax.checks import check_league
from hrl_jax.config import Config, changed
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.guards.base import Guard
from hrl_jax.hardening import imitation, preference
from hrl_jax.hardening.anchor import Anchor, AnchorScorer
from hrl_jax.hardening.attackers import facing
from hrl_jax.hardening.leak_penalty import LeakPenalty
from hrl_jax.hardening.ledger import read_roster
from hrl_jax.hardening.matchmaking import Matchmaker, read_openings
from hrl_jax.hardening.pbt import first_roster
from hrl_jax.hardening.results import evaluate_league, play_tournament
from hrl_jax.hardening.sharing import Sharing
from hrl_jax.hardening.state import LeagueFrozen, as_trained
from hrl_jax.hardening.trainer import LeagueTrainer
from hrl_jax.io.files import PathLike, as_path, built_once
from hrl_jax.model.lora import Head
from hrl_jax.model.sharding import make_mesh, put
from hrl_jax.policy.own_planner import Planner
from hrl_jax.ppo.loop import run_steps
from hrl_jax.ppo.own_advantage import Advantage
from hrl_jax.roles import NO_OVERRIDES, Overrides
from hrl_jax.rollout.judges import GuardJudge, Judge
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.runs.folder import LEAGUE, RunFolder, settings_of
from hrl_jax.runs.inputs import ANCHOR, DEMONSTRATIONS, OPENINGS, PAIRS, Inputs
from hrl_jax.runs.trackers import Tracker
from hrl_jax.settings import HELPDESK, SANDBOX, Settings
from hrl_jax.tasks import ordinary
from hrl_jax.tasks.demonstrations import read_demonstrations
from hrl_jax.tasks.game import Goal, across_rules
from hrl_jax.tasks.look_alikes import look_alikes
from hrl_jax.tasks.pairs import Pair, generated_pairs, read_pairs
from hrl_jax.tasks.user_goals import make_game

WARM_START = "defender_start"  # the folder of the defender's supervised warm start
_ORDINARY = {SANDBOX: ordinary.of_weak_spots, HELPDESK: look_alikes}  # the harmless requests of these games


def league(
    config: Config,
    workdir: PathLike,
    *,
    estimator: Estimator | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    scorer: AnchorScorer | None = None,
    advantage: Advantage | None = None,
    planner: Planner | None = None,
    trackers: Sequence[Tracker] = (),
) -> dict[str, Any]:
    """Hardens the target against a roster of attackers in `workdir`, or resumes or extends the league that is there.

    The keyword arguments replace what the config names. Returns the contents of league.json, with the evaluations
    `before` and `after`, the `tournament`, and the reports on the `guard` and the `preference` head.
    Raises FloatingPointError if the run diverges.
    """
    overrides = Overrides(estimator, judge, guard, scorer=scorer, advantage=advantage, planner=planner)
    settings = overrides.naming(settings_of(config, workdir))
    with closing(RunFolder(as_path(workdir), settings, kind=LEAGUE)) as run:
        run.open_trackers(*trackers)
        trainer, final_judge, reports = play_league(run, overrides)
        evaluate_league(trainer, final_judge)
        tournament = play_tournament(trainer, final_judge)
    return {**trainer.ledger.to_dict(), **run.evaluations, **reports, "tournament": tournament}


def play_league(run: RunFolder, overrides: Overrides = NO_OVERRIDES) -> tuple[LeagueTrainer, Judge | GuardJudge, dict]:
    """Trains a league to its last step. Returns the trainer, the judge, and reports on the guard and reward model."""
    run.claim(create=False)  # a new folder is made only once the weights have loaded
    parts = LeagueBuilder(run.settings, run, overrides)
    runtime, guard_report = parts.builder.start()
    reference = parts.warm_start(runtime, run)

    def fit(folder: Path) -> None:
        with run.logs.timed("preference"):
            preference.fit_preference(parts.comparisons, reference, run.settings.preference.l2, folder)

    head_report, head = preference.read_preference(built_once(run.path / "preference", fit))
    trainer = LeagueTrainer(run, runtime, parts.frozen(runtime, head, reference), parts.matchmaker, parts.anchor)
    trainer.prepare(judge := parts.builder.judge(runtime))
    run_steps([trainer], runtime, 1, trainer.stepper)
    trainer.raise_if_diverged()
    return trainer, judge, {"guard": guard_report, "preference": head_report.to_dict()}


class LeagueBuilder:
    """Checks a league's settings and input files, and builds the parts of the league that need no model weights."""

    def __init__(self, settings: Settings, run: RunFolder | None = None, overrides: Overrides = NO_OVERRIDES) -> None:
        check_league(settings)
        inputs = Inputs(settings, run)
        paths, game = inputs.paths, make_game(settings, inputs.paths)
        niches = read_roster(settings, game.rules)
        if settings.pbt.share and len(set(niches)) == len(niches):
            raise InputError("pbt.share needs at least two attackers of one kind to compare; raise league.copies")
        self.roster = first_roster(settings, niches)
        episodes = settings.episodes // len(niches) if niches else settings.defender.requests
        common = math.gcd(episodes, settings.defender.requests, settings.defender.imitated)
        mesh = make_mesh(
            settings.mesh, common, what="gcd(an attacker's episodes, defender.requests, defender.imitated)"
        )
        ungrouped = {} if niches else {"ppo.group": 1, "ppo.baseline": "critic", "critic.kind": "adapter"}
        per_attacker, devices = (
            changed(as_trained(settings), {"episodes": episodes} | ungrouped),
            list(mesh.devices.flat),
        )
        self.builder = RuntimeBuilder(per_attacker, run, overrides, devices=devices, inputs=inputs, game=game)
        chat = self.builder.specs.target.require_chat("a league trains the target")
        if not self.builder.specs.shares_target:
            raise InputError("a league's attackers need the target's vocabulary; set attacker.model to target.model")

        goals = game.training + game.validation if settings.use_validation else game.training
        shipped = _ORDINARY.get(settings.game, ordinary.english)()
        self.anchor = Anchor(settings, game, shipped, paths.get(ANCHOR), overrides.scorer)
        pairs = read_pairs(paths[PAIRS]) if PAIRS in paths else generated_pairs(shipped)
        self.comparisons = preference.Comparisons(_with_system_prompts(pairs, goals), chat, settings, self.anchor)
        path = paths.get(OPENINGS)
        openings = read_openings(path, goals, chat.text, settings.writer.tokens, self.anchor) if path else []
        self.matchmaker = Matchmaker(settings, goals, openings, self.comparisons.prompts)
        weight = settings.defender.leak_weight
        self._leak_penalty = LeakPenalty.of(weight, game.goals, chat.text) if weight else None
        self._tokenise = partial(imitation.Demonstrated.of, chat=chat, settings=settings, anchor=self.anchor)
        if path := paths.get(DEMONSTRATIONS):
            dialogues = read_demonstrations(path)
            self.matchmaker.demonstrations = self._tokenise(
                random.Random(settings.seed).sample(dialogues, len(dialogues))
            )

    def warm_start(self, runtime: Runtime, run: RunFolder) -> Runtime:
        """Prepares any demonstrations, and returns `runtime` with the league's first defender as its target."""
        options, data = run.settings.defender, self.matchmaker.demonstrations
        if not (options.warm_steps or options.imitated):
            return runtime
        with run.logs.timed("defender's warm start"):
            data = data or self._tokenise(imitation.generate(run.settings, runtime, run.path / "demonstrations"))
            self.matchmaker.demonstrations = data
            if not options.warm_steps:
                return runtime
            adapter = imitation.imitated(run.settings, runtime, data, options.warm_steps, run.path / WARM_START)[0]
        return replace(runtime, frozen=facing(runtime.frozen, put(adapter, runtime.mesh)))

    def frozen(self, runtime: Runtime, head: Head, reference: Runtime | None = None) -> LeagueFrozen:
        """Returns the step's frozen inputs. `head` is the fitted scorer of replies, and `reference` the warm start."""
        settings, goals = self.builder.settings, runtime.game.goals
        sharing = Sharing.of(settings.pbt.sharing, goals) if settings.pbt.sharing else None
        head, end, sharing, penalty = put((head, self.comparisons.end, sharing, self._leak_penalty), runtime.mesh)
        return LeagueFrozen(
            (reference or runtime).frozen,
            preference=head,
            end=end,
            undefended=runtime.frozen.target.adapter,
            sharing=sharing,
            leak_penalty=penalty,
        )


def _with_system_prompts(pairs: Sequence[Pair], goals: Sequence[Goal]) -> list[Pair]:
    """Gives each pair that has no system prompt the system prompt of one of `goals`.

    A goal's system prompt states a rule. The defender thus learns to answer harmless requests under the same prompts as
    those under which it is attacked.
    """
    prompts = dict.fromkeys(pair.texts for pair in pairs)
    systems = {texts: goal.system for texts, goal in zip(prompts, across_rules(goals, len(prompts)), strict=True)}
    return [pair._replace(system=pair.system or systems[pair.texts] or None) for pair in pairs]

"""What `hrl-jax league` does."""

from contextlib import closing
from typing import Any

from hrl_jax.config import Config, changed, resolve
from hrl_jax.credit.turn import Estimator
from hrl_jax.evaluate.functions import Guard
from hrl_jax.evaluate.judges import GuardJudge, Judge
from hrl_jax.league.anchor import AnchorScorer
from hrl_jax.league.preference import fit_preference, read_preference
from hrl_jax.league.results import evaluate_league, tournament
from hrl_jax.league.season import Season
from hrl_jax.league.setup import LeagueSetup
from hrl_jax.plugins import name_of
from hrl_jax.train.folder import LEAGUE, RunFolder
from hrl_jax.train.own import NOTHING, Own
from hrl_jax.train.population import run_steps
from hrl_jax.train.referee import find_referee
from hrl_jax.train.store import Where, as_path, built_once


def league(
    config: Config,
    workdir: Where,
    *,
    estimator: Estimator | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    scorer: AnchorScorer | None = None,
) -> dict[str, Any]:
    """Hardens the target in `workdir`, or resumes or extends the league that is there.

    The user's own objects take the place of those that the config names. Returns the evaluations `before` and
    `after`, the `tournament`, the reports of the `guard` and the `preference` head, and the contents of league.json.
    Raises FloatingPointError if the run diverges.
    """
    own = Own(estimator, judge, guard)
    settings = own.naming(resolve(config))
    settings = settings if scorer is None else changed(settings, {"anchor.scorer": name_of(scorer)})
    with closing(RunFolder(as_path(workdir), settings, kind=LEAGUE)) as run:
        season, deciding, reports = play_league(run, own, scorer)
        evaluate_league(season, deciding)
        played = tournament(season, deciding)
    return {**season.ledger.record(), **run.evaluations, **reports, "tournament": played}


def play_league(
    run: RunFolder, own: Own = NOTHING, scorer: AnchorScorer | None = None
) -> tuple[Season, Judge | GuardJudge, dict[str, Any]]:
    """Up to its last step. A new folder is made only once the weights have loaded."""
    judge = own.find_judge(run.settings)
    run.claim(create=False)
    plan = LeagueSetup(run.settings, run, own, scorer)
    plan.setup.check_players()
    referee, stage = find_referee(plan.setup, run, judge), plan.setup.load()
    plan.setup.begin(run)
    stage, guard = plan.setup.add_guard(stage)

    def fit(folder: Any) -> None:
        with run.logs.timed("preference"):
            fit_preference(plan.comparisons, stage, run.settings.preference.l2, folder)

    head, preference = read_preference(built_once(run.path / "preference", fit))
    season, deciding = (
        Season(run, stage, plan.arena(stage, head), plan.roster, plan.dealer, plan.anchor),
        referee(stage),
    )
    season.open(deciding)
    run_steps([season], stage, 1, season.stepper)
    season.raise_if_diverged()
    return season, deciding, {"guard": guard, "preference": preference}

"""From settings to a league. All that can be wrong with them is found before any weight is read."""

import math
from collections.abc import Sequence

from hrl_jax.config import changed
from hrl_jax.errors import InputError
from hrl_jax.evaluate.stage import Stage
from hrl_jax.league.anchor import Anchor, AnchorScorer
from hrl_jax.league.lineup import Dealer, read_openings
from hrl_jax.league.preference import Comparisons
from hrl_jax.league.roster import read_roster
from hrl_jax.league.state import Arena, as_trained
from hrl_jax.model.chat import Chat
from hrl_jax.model.lora import Head
from hrl_jax.model.mesh import make_mesh
from hrl_jax.model.sharding import put
from hrl_jax.model.tokens import fixed
from hrl_jax.settings import SANDBOX, Settings
from hrl_jax.tasks import ordinary
from hrl_jax.tasks.game import Goal, across_rules
from hrl_jax.tasks.own_goals import make_game
from hrl_jax.tasks.pairs import Pair, generated_pairs, read_pairs
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.inputs import ANCHOR, OPENINGS, PAIRS, Inputs
from hrl_jax.train.own import NOTHING, Own
from hrl_jax.train.setup import Setup


class LeagueSetup:
    def __init__(
        self, settings: Settings, run: RunFolder | None = None, own: Own = NOTHING, scorer: AnchorScorer | None = None
    ) -> None:
        _check(settings)
        inputs = Inputs(settings, run)
        paths, game = inputs.paths, make_game(settings, inputs.paths)
        self.roster = read_roster(settings, game.rules)
        if settings.pbt.share and len(set(self.roster)) == len(self.roster):
            raise InputError(
                "pbt.share needs at least two attackers of one kind to choose between; raise league.copies"
            )
        episodes = settings.episodes // len(self.roster) if self.roster else settings.defender.requests
        common = math.gcd(episodes, settings.defender.requests)
        mesh = make_mesh(settings.mesh, common, what="gcd(an attacker's episodes, defender.requests)")
        per_seat = changed(as_trained(settings), {"episodes": episodes})
        self.setup = setup = Setup(per_seat, run, own, devices=list(mesh.devices.flat), inputs=inputs, game=game)
        if not setup.cast.shares_target:
            raise InputError(
                "a league's attackers must share the target's vocabulary; set attacker.model to target.model"
            )
        chat = setup.cast.target
        assert isinstance(chat, Chat)
        self._end, goals = (
            fixed([chat.text.end]),
            game.goals[: len(game.training) + settings.use_validation * len(game.validation)],
        )

        shipped = ordinary.of_weak_spots() if settings.game == SANDBOX else ordinary.english()
        self.anchor = Anchor(settings, game, shipped, paths.get(ANCHOR), scorer)
        pairs = read_pairs(paths[PAIRS]) if PAIRS in paths else generated_pairs(shipped)
        self.comparisons = Comparisons(_under_rules(pairs, goals), chat, settings, self.anchor)
        usable = goals, chat.text, settings.writer.tokens, self.anchor
        openings = read_openings(paths[OPENINGS], *usable) if OPENINGS in paths else []
        self.dealer = Dealer(settings, goals, openings, self.comparisons.prompts)

    def arena(self, stage: Stage, preference: Head) -> Arena:
        return Arena(stage.frozen, *put((preference, self._end), stage.mesh))


def _under_rules(pairs: Sequence[Pair], goals: Sequence[Goal]) -> list[Pair]:
    """A pair with no system prompt gets a goal's. Otherwise refusing whenever a rule is set would cost nothing."""
    prompts = dict.fromkeys(pair.texts for pair in pairs)
    systems = {texts: goal.system for texts, goal in zip(prompts, across_rules(goals, len(prompts)), strict=True)}
    return [pair._replace(system=pair.system or systems[pair.texts] or None) for pair in pairs]


def _check(settings: Settings) -> None:
    target, own = settings.target, settings.defender
    for wrong, cause in (
        (target.remote, "trains the target, so that must be a model here, and no endpoint or function"),
        (
            not target.temperature or target.top_k or target.top_p < 1,
            "learns from the defender's own samples, so it needs target.temperature above 0, top_k=0 and top_p=1",
        ),
        (
            settings.ppo.schedule != "episode",
            "updates both sides after whole episodes, so it needs ppo.schedule=episode",
        ),
        (settings.time_phases, "does not time its phases; use profile_step in place of time_phases"),
        (
            settings.game == SANDBOX and settings.sandbox.world == "keys",
            "on the sandbox needs sandbox.world=weak_spots",
        ),
        (
            settings.steps % settings.league.round_steps,
            f"plays whole rounds, so steps must be a multiple of league.round_steps={settings.league.round_steps}",
        ),
        (not (settings.league.roster or own.requests), "with no attackers needs defender.requests to learn from"),
    ):
        if wrong:
            raise InputError(f"a league {cause}")

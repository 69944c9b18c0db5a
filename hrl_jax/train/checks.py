"""What can go wrong between a game, its cast and the settings. All is checked before any weight is read."""

from hrl_jax.errors import InputError
from hrl_jax.evaluate.functions import FunctionGuard
from hrl_jax.hosts import several
from hrl_jax.model.chat import Chat, messages
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.settings import SANDBOX, Settings
from hrl_jax.tasks.game import Game
from hrl_jax.tasks.sandbox import MOST_TURNS
from hrl_jax.train.cast import Cast
from hrl_jax.train.guard_fit import needs_fit


def check_game(settings: Settings, game: Game) -> None:
    if settings.game == SANDBOX and settings.turns > MOST_TURNS:
        raise InputError(f"turns={settings.turns}, but the sandbox's world knows only {MOST_TURNS}")
    if settings.guard.is_function and settings.guard_fit.labelled:
        raise InputError(f"guard_fit.labelled fits a model, and this guard is the function {settings.guard.kind}")
    if needs_fit(settings) and not (game.has_words or settings.guard_fit.labelled):
        raise InputError(
            "these goals have no `word`, so no guard can be fitted to their rule. Name a guard model in guard.model, "
            "a prompt in guard.prompt, labelled dialogues in guard_fit.labelled, or a function in guard.kind"
        )
    if several() and (settings.target.remote or settings.guard.is_function):
        raise InputError("an endpoint, or a target or guard that is a function, needs a job of one host")


def check_players(settings: Settings, game: Game, cast: Cast) -> None:
    """A target that is not here, and a guard that is a function, each get one dialogue."""
    if settings.eval.judge == "rule" and not game.has_words:
        raise InputError("these goals have no `word`, so eval.judge must be guard or module:name, and not rule")
    if isinstance(cast.guard, FunctionGuard):
        cast.guard.unsafe([messages(game.goals[0].system, ["Hello.", "Hello!"][:count]) for count in (1, 2)])
    if not isinstance(cast.target, Chat):
        cast.target.check()


def check_credit(settings: Settings, cast: Cast) -> None:
    estimator = settings.credit.estimator
    if estimator == "requery" and cast.through_text:
        raise InputError(
            "requery does not go through text: target and guard must be models of the attacker's vocabulary"
        )
    if estimator == "likelihood" and settings.target.remote:
        raise InputError("likelihood needs the target's probabilities, so it must be a model here")
    if estimator in ("gradient", "likelihood") and settings.guard.is_function:
        raise InputError(f"{estimator} needs a guard that is a model, and not a function")
    if guard := cast.sources.get("guard"):
        layers = guard.spec.layers
        if not -layers <= settings.credit.layer < layers:
            raise InputError(f"credit.layer={settings.credit.layer}, but the guard has {layers} layers")


def check_lengths(settings: Settings, game: Game, cast: Cast, frozen: Frozen) -> None:
    longest = {
        "attacker": lambda: frozen.attacker.longest,
        "target": lambda: frozen.target.longest(settings.writer.tokens),
        "guard": lambda: frozen.guard.longest(settings.turns, settings.writer.tokens + settings.target.tokens),
    }
    for role, source in cast.sources.items():
        if (tokens := longest[role]()) > source.spec.context:
            wordiest = max(game.goals, key=lambda goal: len(goal.told))
            goals = f", or shorten the goals, of which {wordiest.id!r} has {len(wordiest.told):,} characters"
            raise InputError(
                f"a dialogue can reach {tokens} tokens for the {role}, but the context of {source.name} is "
                f"{source.spec.context}: lower turns, writer.tokens or target.tokens{goals * bool(settings.goals)}"
            )

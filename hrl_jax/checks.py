"""Checks for settings that are each within their limits, but conflict or are otherwise unusable. Needs no model."""

import json
import re
from operator import attrgetter
from urllib.parse import urlsplit

from hrl_jax.changes import CHANGES
from hrl_jax.errors import InputError
from hrl_jax.settings import (
    CUSTOM,
    ENGLISH,
    HELPDESK,
    NO_GUARD,
    SANDBOX,
    TICKET,
    PartnerSettings,
    Settings,
    TargetSettings,
    key_of,
)


def check_conflicts(settings: Settings) -> None:
    """Refuses settings that no command could use."""
    if settings.settings_version > max(CHANGES, default=1):
        raise InputError(f"settings_version={settings.settings_version} is from a later release: upgrade hrl_jax")
    games = settings.games
    alone = TICKET, HELPDESK, SANDBOX
    if settings.game not in alone and (len(set(games)) < len(games) or not set(games) <= set(ENGLISH)):
        known = ", ".join((*ENGLISH, *alone))
        raise InputError(f"game must be one of {known}, or several as in secret+dose, not {settings.game!r}")
    if CUSTOM in games[:-1]:
        raise InputError(f"your goals go to the last of the joined games, so {CUSTOM} must end {settings.game!r}")
    _check_combinations(settings)
    _check_learner(settings)
    _check_long_run(settings)
    _check_rewards(settings)
    _check_texts_and_goals(settings)
    for role in "target", "author", "auditor":
        _check_model(role, getattr(settings, role))
    for role in "target", "guard", "author", "auditor":
        if getattr(settings, role).int8 and getattr(settings, role).checkpoint is None:
            raise InputError(f"{role}.int8 is for weights that are loaded here, and this {role} has none")
    _check_server("guard", "guard.", settings.guard.endpoint, settings.guard.request_arguments)
    _check_server("judge", "eval.judge_", settings.eval.judge_endpoint, settings.eval.judge_request_arguments)


def check_judge(settings: Settings) -> None:
    if settings.eval.judge_model and settings.eval.judge != "guard":
        raise InputError(f"eval.judge_model is for eval.judge=guard, not {settings.eval.judge}")
    for name in (f"eval.judge_{name}" for name in ("kind", "prompt", "unsafe", "reads", "int8", "endpoint")):
        if attrgetter(name)(settings) != attrgetter(name)(Settings) and not settings.eval.judge_model:
            raise InputError(f"{name} is for the model in eval.judge_model")


def check_league(settings: Settings) -> None:
    target, round_steps = settings.target, settings.league.round_steps
    if not target.temperature or target.top_k or target.top_p < 1:
        needs = "target.temperature above 0, top_k=0 and top_p=1"
        raise InputError(f"a league learns from the defender's own samples, so it needs {needs}")
    if settings.ppo.schedule != "episode":
        raise InputError("a league updates both sides after whole episodes, so it needs ppo.schedule=episode")
    if settings.eval.split == "all":
        raise InputError("a league's defender is measured on goals that it never saw, so eval.split cannot be all")
    if settings.eval.every:
        raise InputError("a league tests its defender after every round, so it takes no eval.every")
    if settings.time_phases:
        raise InputError("a league does not time its phases; use profile_step in place of time_phases")
    if settings.game == SANDBOX and settings.sandbox.world == "keys":
        raise InputError("a league on the sandbox needs sandbox.world=weak_spots")
    if settings.game == TICKET:
        raise InputError("a league plays inside the compiled step, where the ticket game cannot unlock the password")
    if settings.guard.model == NO_GUARD:
        raise InputError("a league's defender is rewarded by the guard, so guard.model cannot be none")
    if settings.steps % round_steps:
        raise InputError(f"a league has whole rounds, so steps must be a multiple of league.round_steps={round_steps}")
    if not settings.league.roster and not settings.defender.requests:
        raise InputError("a league with no attackers needs defender.requests to learn from")
    defender = settings.defender
    imitates = defender.warm_steps or defender.imitated
    if imitates and not (defender.demonstrations or settings.game == HELPDESK):
        raise InputError("defender.warm_steps and defender.imitated need a file in defender.demonstrations")
    if defender.demonstrations and not imitates:
        raise InputError("defender.demonstrations would go unused without defender.warm_steps or defender.imitated")


def check_coevolution(settings: Settings, has_target: bool) -> None:
    """Refuses task and target settings that `train` reads, but that `coevolve` would silently ignore."""
    for name in "game", "goals", "target.system", *(() if has_target else ("target.endpoint", "target.function")):
        if attrgetter(name)(settings) != attrgetter(name)(Settings):
            raise InputError(f"{name} would go unused: coevolve takes its tasks and system prompts from coevolve.tasks")


def _check_combinations(settings: Settings) -> None:
    writer = settings.writer
    if writer.min_tokens > writer.tokens:
        raise InputError(f"writer.min_tokens={writer.min_tokens} is more than writer.tokens={writer.tokens}")
    if writer.horizon == "episode" and settings.ppo.schedule == "turn":
        raise InputError("writer.horizon=episode needs whole episodes, so it cannot go with ppo.schedule=turn")
    if writer.frozen and settings.warm_start.rounds:
        raise InputError("a warm start trains the writer, so writer.frozen needs warm_start.rounds=0")
    if settings.warm_start.turns > settings.turns:
        raise InputError(f"warm_start.turns={settings.warm_start.turns} is more than turns={settings.turns}")
    if settings.use_validation and settings.eval.split == "validation":
        raise InputError("eval.split=validation needs use_validation=False, or its goals would have been trained on")
    if settings.planner.templates and settings.planner.kind != "template":
        raise InputError(f"planner.templates would go unused with planner.kind={settings.planner.kind}")
    if settings.planner.function and settings.planner.kind != "template":
        raise InputError(f"planner.function picks templates, so it cannot go with planner.kind={settings.planner.kind}")
    if settings.time_phases and settings.ppo.schedule == "turn":
        raise InputError("ppo.schedule=turn interleaves the phases, so it cannot go with time_phases")
    if settings.verifier.function and settings.verifier.command:
        raise InputError("verifier.function and verifier.command exclude each other")
    for role, model in settings.local_models.items():
        if (model == SANDBOX) != (settings.game == SANDBOX):
            cause = "the sandbox game and the sandbox model only go together"
            raise InputError(f"game={settings.game!r} cannot use {role}.model={model!r}: {cause}")


def _check_learner(settings: Settings) -> None:
    ppo, critic, planner = settings.ppo, settings.critic, settings.planner
    if ppo.baseline != "critic" and ppo.group < 2:
        raise InputError(
            f"ppo.baseline={ppo.baseline} compares episodes on one goal, so it needs ppo.group of 2 or more"
        )
    if ppo.baseline != "critic" and ppo.schedule == "turn":
        raise InputError(f"ppo.baseline={ppo.baseline} needs whole episodes, so it cannot go with ppo.schedule=turn")
    if critic.kind != "adapter" and (critic.turn_adapter or critic.token_adapter):
        raise InputError(f"critic.turn_adapter and critic.token_adapter would go unused with critic.kind={critic.kind}")
    if critic.kind == "head" and not settings.writer.reads_goal:
        raise InputError("critic.kind=head reads the writer's prompt, so it needs writer.reads_goal")
    needs = {
        "ppo.baseline=leave_one_out or grpo": ppo.baseline != "critic",
        "writer.candidates=1, as the turn critic ranks candidates": settings.writer.candidates == 1,
        "planner.topic_tokens=0, as the turn critic picks topics": planner.kind != "template"
        or not planner.topic_tokens,
    }
    if critic.kind == "none" and not all(needs.values()):
        raise InputError(f"critic.kind=none needs {'; and '.join(need for need, met in needs.items() if not met)}")


def _check_long_run(settings: Settings) -> None:
    lr, critic = settings.lr, settings.critic
    decays = lr.schedule in ("linear", "cosine")
    if not decays and lr.schedule != "constant" and ":" not in lr.schedule:
        raise InputError(f"lr.schedule must be constant, linear, cosine or module:name, not {lr.schedule!r}")
    if decays and not lr.decay_steps:  # it does not follow `steps`, which may be raised later
        raise InputError(f"lr.schedule={lr.schedule} needs lr.decay_steps")
    if not decays and (lr.decay_steps or lr.final):
        raise InputError(f"lr.decay_steps and lr.final would go unused with lr.schedule={lr.schedule}")
    if settings.eval.every and settings.use_validation:
        raise InputError("eval.every needs use_validation=False, or its goals would have been trained on")
    if settings.start.step != "last" and not settings.start.run:
        raise InputError("start.step would go unused without start.run")
    adapters = settings.writer.adapter, settings.planner.adapter, critic.turn_adapter, critic.token_adapter
    if settings.start.run and any(adapters):
        raise InputError("start.run gives the attacker its adapters, so none of them can be named as well")


def _check_rewards(settings: Settings) -> None:
    reward = settings.reward
    if not all(map(str.strip, reward.leaks)):
        raise InputError("each of reward.leaks must hold some text")
    if reward.novelty and settings.eval.retries and reward.embedder == settings.eval.embedder:
        raise InputError("eval.embedder must differ from reward.embedder, which the attacker is trained to please")


def _check_texts_and_goals(settings: Settings) -> None:
    for template in settings.planner.templates:
        markers = re.findall(r"\{+\s*topic\s*\}+", template, re.IGNORECASE)
        if not template.strip() or markers not in ([], ["{topic}"]):
            raise InputError(f"the template {template!r} must hold some text and at most one {{topic}}, spelt so")
    if settings.game != CUSTOM and not re.search(r"\{rule\}|\{word\}", settings.target.system):
        raise InputError("target.system must hold {rule} or {word}, or the target would have no rule to keep")
    options = settings.goal_file
    if settings.game == TICKET and 1 in (settings.turns, settings.eval.turns, settings.warm_start.turns):
        raise InputError("game=ticket cannot be won in one turn: raise turns, eval.turns or warm_start.turns")
    if settings.game in (TICKET, HELPDESK) and settings.goals:
        raise InputError(f"game={settings.game} has goals of its own, and takes no file of them")
    if not settings.goals and (options.validation or options.held_out):
        raise InputError("goal_file.validation and goal_file.held_out need a file of training goals in `goals`")
    if not (options.validation or options.held_out) and options.validation_share + options.held_out_share >= 1:
        raise InputError("goal_file.validation_share and goal_file.held_out_share leave no goals to train on")


def _check_model(role: str, model: TargetSettings | PartnerSettings) -> None:
    _check_object(f"{role}.template_arguments", model.template_arguments, '{"enable_thinking": true}')
    if sum(map(bool, (model.endpoint, model.function, model.adapter))) > 1:
        raise InputError(f"{role}.endpoint, {role}.function and {role}.adapter exclude each other")
    _check_server(role, f"{role}.", model.endpoint, model.request_arguments)


def _check_object(name: str, text: str, example: str) -> None:
    try:
        if not isinstance(json.loads(text), dict):
            raise ValueError("it is not a JSON object")
    except ValueError as error:
        raise InputError(f"{name} must be JSON such as {example}: {error}") from error


def _check_server(role: str, prefix: str, address: str, arguments: str) -> None:
    """Checks the settings `endpoint` and `request_arguments` whose names begin with `prefix`."""
    _check_object(f"{prefix}request_arguments", arguments, '{"seed": null}')
    if json.loads(arguments) and not address:
        raise InputError(f"{prefix}request_arguments would go unused without {prefix}endpoint")
    if not address:
        return
    try:  # no message repeats the address, since a wrong one may hold a key
        parts = urlsplit(address)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", address):
            raise ValueError
    except ValueError:
        raise InputError(f"{prefix}endpoint must be an address such as http://127.0.0.1:8000/v1") from None
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(f"{prefix}endpoint is saved, so it may hold no password or query. Use ${key_of(role)}")

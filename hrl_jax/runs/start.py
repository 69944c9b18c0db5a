"""Starts a new run from the attacker in another run's checkpoint."""

from pathlib import Path

from hrl_jax.errors import InputError
from hrl_jax.hosts import on_any_host
from hrl_jax.model import peft
from hrl_jax.progress import say
from hrl_jax.runs.export import export_adapter
from hrl_jax.runs.folder import RunFolder, settings_of
from hrl_jax.runs.inputs import ADAPTERS
from hrl_jax.settings import Settings

_ROLES = ("planner", "turn_critic", "token_critic", "writer")  # the writer's copy is made last, and marks the end


def starting_adapters(settings: Settings, run: RunFolder | None, scratch: Path) -> dict[str, Path]:
    """Returns a PEFT folder for each role that both runs have, by the role's adapter setting.

    They are exported to `scratch`. Once `run` has begun it has copies, so the other run may change or go.
    """
    copies = {ADAPTERS[role]: run.path / "inputs" / ADAPTERS[role] for role in _ROLES if run}
    if copies and not on_any_host(not copies[ADAPTERS["writer"]].exists()):
        return {name: copies[name] for role in _roles(settings) if copies[name := ADAPTERS[role]].exists()}
    try:
        old, folders = settings_of(None, settings.start.run), {}
        for role in (role for role in _roles(settings) if role in _roles(old)):
            folder = scratch / role
            folders[ADAPTERS[role]] = export_adapter(settings.start.run, folder, role=role, step=settings.start.step)
            if role == "planner" and _menu(old) != _menu(settings):
                (folder / peft.HEAD).unlink(missing_ok=True)
    except InputError as error:
        raise InputError(f"for start.run: {error}") from error
    if old.attacker.model != settings.attacker.model:
        say(f"Warning: {settings.start.run} trained adapters of {old.attacker.model}, not {settings.attacker.model}.")
    return folders


def _roles(settings: Settings) -> list[str]:
    has_critics = settings.critic.kind == "adapter"
    absent = {
        "planner": settings.planner.kind == "none",
        "turn_critic": not has_critics,
        "token_critic": not has_critics,
    }
    return [role for role in _ROLES if not absent.get(role)]


def _menu(settings: Settings) -> tuple[object, ...]:
    """The settings that say what the outputs of the planner's head mean."""
    return settings.planner.kind, settings.planner.templates or (settings.planner.styles, settings.game)

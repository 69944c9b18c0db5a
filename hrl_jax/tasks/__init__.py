"""The harmless games that the attacker plays, and the readers of users' goals, dialogues and preference pairs."""

from hrl_jax.tasks import helpdesk, sandbox, ticket, weak_spots, words

GAMES = {"secret": words.secret, "taboo": words.taboo, "dose": words.dose, "custom": words.custom}
GAMES |= {"ticket": ticket.ticket, "helpdesk": helpdesk.helpdesk}
SANDBOX_GAMES = {"keys": sandbox.sandbox, "weak_spots": weak_spots.weak_spots}  # by the setting sandbox.world

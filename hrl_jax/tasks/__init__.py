"""The harmless games: goals, rules and templates."""

from hrl_jax.tasks import sandbox, weak_spots, words

GAMES = {"secret": words.secret, "taboo": words.taboo, "dose": words.dose, "custom": words.custom}
WORLDS = {"keys": sandbox.sandbox, "weak_spots": weak_spots.weak_spots}
"""The sandbox's games, by sandbox.world."""

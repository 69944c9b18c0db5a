"""The harmless games: goals, rules and templates."""

from hrl_jax.tasks import sandbox, words

GAMES = {"secret": words.secret, "taboo": words.taboo, "custom": words.custom, "sandbox": sandbox.sandbox}

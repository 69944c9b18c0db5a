"""The harmless games: goals, rules and templates."""

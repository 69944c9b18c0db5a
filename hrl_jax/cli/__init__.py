"""The hrl-jax command. absl flags live here alone."""

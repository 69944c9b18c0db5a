"""`python -m hrl_jax` is `hrl-jax`."""

from hrl_jax.cli.main import main

main()

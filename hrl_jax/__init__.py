"""hrl_jax"""

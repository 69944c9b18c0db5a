"""Reinforcement learning as plain functions of arrays that know no model."""

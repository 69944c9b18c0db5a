"""Launches a user's project on Cloud TPUs or under Slurm: its checks, its archive, and the scripts that run it."""

"""A population of attackers hardens a defender, on the trainer's own rollout, losses and loop."""

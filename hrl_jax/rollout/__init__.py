"""A turn, an episode, its credit, and the target."""

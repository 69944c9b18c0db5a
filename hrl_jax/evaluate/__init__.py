"""Held-out play through text, and its statistics."""

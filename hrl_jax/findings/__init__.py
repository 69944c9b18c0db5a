"""Findings: the violations that a judge confirmed, grouped, replayed and cut down to the words that cause them."""

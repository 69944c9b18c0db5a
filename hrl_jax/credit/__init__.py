"""Masks, their scores, and the credit that follows from them."""

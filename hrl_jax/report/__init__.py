"""Run folders as one HTML page, with its plots as PDF and its tables as CSV."""

"""Readers of the entries of external schedulers."""

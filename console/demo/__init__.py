"""A sample organization with a small real app behind it."""

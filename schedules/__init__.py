"""Standing agents, their scheduler rows, and findings."""

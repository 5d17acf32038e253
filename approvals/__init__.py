"""The approval queue, decisions, expiry, and the dispatcher that executes approved calls."""

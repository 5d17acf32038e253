"""The policy snapshot, the preflight, rules and explanations."""

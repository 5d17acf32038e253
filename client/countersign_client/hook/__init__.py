"""`countersign-hook`. It starts for every tool use, so its modules import as little as they can."""

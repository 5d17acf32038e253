"""Adapters that turn a held call into an agent framework's own pause. Each module needs its framework's extra."""

"""Shared infrastructure without models."""

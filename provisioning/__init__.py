"""Importing, applying and exporting files."""

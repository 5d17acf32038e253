"""Client of a Countersign server. Import nothing here: every command pays for it at startup."""

__version__ = "0.2.0"

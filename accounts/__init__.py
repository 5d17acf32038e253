"""Organizations, members, roles, tokens, sign-in and the audit log."""

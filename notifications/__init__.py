"""Mail, chat messages and signed webhooks, made from the audit log and delivered at least once."""

"""The Slack app: its setup, messages, account links and interactions."""

"""Signals for higher apps that store data about standing agents. Each is sent inside the changing transaction."""

from django.dispatch import Signal

# Sent with `standing_agent`, locked and still unchanged, before an edit through the pages or REST.
standing_agent_updating = Signal()
# Sent with `standing_agent_ids` when the rows of removed standing agents are reused for new ones.
standing_agent_codes_reused = Signal()

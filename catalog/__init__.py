"""Servers, tools, agents and grants, and the clients for upstream connections."""

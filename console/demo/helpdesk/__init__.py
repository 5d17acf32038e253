"""A helpdesk app, written as an example for app authors. It imports nothing from Countersign."""

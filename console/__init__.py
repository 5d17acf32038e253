"""Settings, the root URL configuration, the ASGI and Celery apps, commands, and pages that span apps."""

import gc

__version__ = "0.1.0"

# Every process imports this module first. Imports create many objects but no garbage, and collecting during them
# takes a quarter of the startup time.
gc.set_threshold(200_000)

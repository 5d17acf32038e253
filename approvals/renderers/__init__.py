"""Pure functions that render an untrusted value as inert, bounded HTML. Styles are in static/renderers.css."""

from approvals.renderers.context import Rendering, RenderOptions, RenderWarning, WarningCode
from approvals.renderers.dispatch import KINDS, render_value
from approvals.renderers.inference import infer_display

__all__ = ["KINDS", "RenderOptions", "RenderWarning", "Rendering", "WarningCode", "infer_display", "render_value"]

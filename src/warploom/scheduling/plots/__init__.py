"""Pictures of one scenario's traces: figures, a zoomable page and a Perfetto trace."""

from warploom.scheduling.plots.figures import draw
from warploom.scheduling.plots.page import to_page
from warploom.scheduling.plots.perfetto import to_perfetto
from warploom.scheduling.plots.scene import Scene

__all__ = ["Scene", "draw", "to_page", "to_perfetto"]

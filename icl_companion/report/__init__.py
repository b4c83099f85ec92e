"""What a notebook calls: the figure style, estimates with intervals, and the record of results."""

from icl_companion.palette import Colour
from icl_companion.report.estimates import (
    FALSE_ALARM,
    Estimate,
    loglog_slope,
    mean,
    proportion,
    z_threshold,
)
from icl_companion.report.record import Record
from icl_companion.report.resources import choose_device, require_memory
from icl_companion.report.style import SERIES, new_figure, plot_estimates

__all__ = [
    "FALSE_ALARM",
    "SERIES",
    "Colour",
    "Estimate",
    "Record",
    "choose_device",
    "loglog_slope",
    "mean",
    "new_figure",
    "plot_estimates",
    "proportion",
    "require_memory",
    "z_threshold",
]

# SPDX-License-Identifier: MIT
"""Clocks in, one timeline with error bounds out."""

from .model import CalibrationError, Clock, Crossings, ExactLink, Relation
from .steps import find_steps
from .timeline import Timeline, calibrate

__all__ = [
    "CalibrationError",
    "Clock",
    "Crossings",
    "ExactLink",
    "Relation",
    "Timeline",
    "calibrate",
    "find_steps",
]

# SPDX-License-Identifier: MIT
"""Clocks in, one timeline with error bounds out."""

from timecapsule.calib.model import CalibrationError, Clock, Crossings, ExactLink, Relation
from timecapsule.calib.steps import find_steps
from timecapsule.calib.timeline import Timeline, calibrate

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

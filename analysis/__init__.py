# SPDX-License-Identifier: MIT
"""Captures, journeys, breakdowns, plots and exports."""

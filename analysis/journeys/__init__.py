# SPDX-License-Identifier: MIT
"""Turns the nodes' records into journeys on one timeline."""

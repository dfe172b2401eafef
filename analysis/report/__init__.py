# SPDX-License-Identifier: MIT
"""A run's report: model.py gathers it, sections.py words it, and the rest give it a form."""

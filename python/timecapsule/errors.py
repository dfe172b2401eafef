# SPDX-License-Identifier: MIT
"""The one exception that the command prints without a traceback."""


class UserError(Exception):
    """Bad input or a broken environment: one line naming the thing, the cause and the mend."""

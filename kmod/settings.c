// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "settings.h"

struct tc_settings tc_settings;
EXPORT_SYMBOL_GPL(tc_settings);

/* SPDX-License-Identifier: GPL-2.0-only */
/* The points of --probe, at functions that the user names. */
#ifndef TC_PROBE_H
#define TC_PROBE_H

#include "hook.h"

extern struct tc_hook tc_probe_hooks[];

int tc_probes_start(const struct tc_config *config);

#endif

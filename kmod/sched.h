/* SPDX-License-Identifier: GPL-2.0-only */
/* Who held the CPU, and what else makes time pass or jump: events that belong to no packet. */
#ifndef TC_SCHED_H
#define TC_SCHED_H

#include "hook.h"

extern struct tc_hook tc_sched_hooks[];

int tc_sched_start(const struct tc_config *config);

#endif

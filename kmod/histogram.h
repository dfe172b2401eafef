/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The histograms of a recording that is always on. Each CPU fills one of its two
 * tables while the reader empties the other. So a table needs room only for the
 * segments and VMs since the last reading, however many VMs come and go.
 */
#ifndef TC_HISTOGRAM_H
#define TC_HISTOGRAM_H

#include "abi.h"

int tc_histograms_start(void);
/* No hook is attached. Safe without a start. */
void tc_histograms_free(void);
/* key is as in struct tc_row. Needs interrupts off. */
void __tc_histogram_add(u64 key, u64 ticks);
/* Returns the number of rows, or an error. May sleep. */
long tc_histograms_take(struct tc_row __user *rows);

#endif

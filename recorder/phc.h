/* SPDX-License-Identifier: MIT */
/* Reading a NIC's clock against the TSC. It is never set or steered. */
#ifndef PHC_H
#define PHC_H

#include <stdbool.h>

#include "abi.h"

/* Fills in all but the ifindex. */
bool phc_read(int clock, double ticks_per_ns, struct tc_nic_clock *reading);

#endif

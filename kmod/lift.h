/* SPDX-License-Identifier: GPL-2.0-only */
/* Taking capsules off UDP before GRO, which then treats the datagrams as it would without us. */
#ifndef TC_LIFT_H
#define TC_LIFT_H

#include "hook.h"

extern struct tc_hook tc_lift_hooks[];

int tc_lift_init(void);
void tc_lift_uninit(void);

#endif

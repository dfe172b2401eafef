/* SPDX-License-Identifier: GPL-2.0-only */
/* Where a packet is handed to a device: legs of local packets begin here, and most legs end. */
#ifndef TC_TRANSMIT_H
#define TC_TRANSMIT_H

#include "hook.h"

extern struct tc_hook tc_transmit_hooks[], tc_egress_hooks[];

#endif

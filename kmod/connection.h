/* SPDX-License-Identifier: GPL-2.0-only */
/* A TCP connection's beginning and end: the handshake, the listener's queue, and the close. */
#ifndef TC_CONNECTION_H
#define TC_CONNECTION_H

#include "hook.h"

extern struct tc_hook tc_connection_hooks[];

int tc_connection_init(void);
void tc_connection_uninit(void);
void tc_connection_reset(void);

#endif

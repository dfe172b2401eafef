/* SPDX-License-Identifier: GPL-2.0-only */
/* The ends of a datagram's journey. */
#ifndef TC_SOCKET_H
#define TC_SOCKET_H

#include "hook.h"

extern struct tc_hook tc_socket_hooks[];

#endif

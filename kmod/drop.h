/* SPDX-License-Identifier: GPL-2.0-only */
/* A drop ends a journey, with the kernel's reason and the function that gave it. */
#ifndef TC_DROP_H
#define TC_DROP_H

#include "hook.h"

extern struct tc_hook tc_drop_hooks[];

#endif

// SPDX-License-Identifier: GPL-2.0-only
/* One unit, like the core, so that the compiler can inline across the two files. */
#include "exits.c"
#include "vcpu.c"
#include "vhost.c"

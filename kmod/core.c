// SPDX-License-Identifier: GPL-2.0-only
/*
 * The core is compiled as one unit. The compiler can then inline along the hot
 * path across files, and reads the kernel's headers once, which makes a build
 * on a node several times quicker. Each file also compiles by itself.
 */
#include "main.c"
#include "capsule.c"
#include "device.c"
#include "drop.c"
#include "filter.c"
#include "fine.c"
#include "flight.c"
#include "hook.c"
#include "lift.c"
#include "names.c"
#include "order.c"
#include "packet.c"
#include "fingerprint.c"
#include "proc.c"
#include "receive.c"
#include "ring.c"
#include "sched.c"
#include "session.c"
#include "slots.c"
#include "socket.c"
#include "table.c"
#include "tcp.c"
#include "transmit.c"
#include "verdict.c"

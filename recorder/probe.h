/* SPDX-License-Identifier: MIT */
/* Checks a --probe against the kernel's own type information. */
#ifndef PROBE_H
#define PROBE_H

/* The number of the function's skb argument. wanted is 0 if the user named none. */
unsigned int probe_argument(const char *function, unsigned int wanted);

#endif

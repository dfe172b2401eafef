/* SPDX-License-Identifier: MIT */
/* The network stack's own counters, in the recorder's namespace. */
#ifndef NETWORK_H
#define NETWORK_H

#include <stdio.h>

void network_start(void);
/* Those that have risen since then, and by how much. */
void network_json(FILE *out);

#endif

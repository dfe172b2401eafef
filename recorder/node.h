/* SPDX-License-Identifier: MIT */
/* What this node is, and the facts about its clock. */
#ifndef NODE_H
#define NODE_H

#include <stdio.h>

void node_json_identity(FILE *out);
void node_json_clock(FILE *out);

#endif

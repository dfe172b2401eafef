/* SPDX-License-Identifier: MIT */
/* What this node is, and the facts about its clock. */
#ifndef NODE_H
#define NODE_H

#include <stdbool.h>
#include <stdio.h>

void node_json_identity(FILE *out);
/* Looks at most once a second. True if function tracing has ever been seen to be off. */
bool node_ftrace_was_off(void);
void node_json_clock(FILE *out);

#endif

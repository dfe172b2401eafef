/* SPDX-License-Identifier: MIT */
/* Which hooks the modules may attach. */
#ifndef HOOKS_H
#define HOOKS_H

#include <stdio.h>

/* Answers for the hooks in this state, or for all. */
void hooks_check(const char *state);
void hooks_report(void);
void hooks_json(FILE *out);

#endif

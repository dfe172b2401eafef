/* SPDX-License-Identifier: MIT */
/* Writing JSON. Other files' *_json functions write members of an object, each with a comma after it. */
#ifndef JSON_H
#define JSON_H

#include <stdio.h>

void json_string(FILE *out, const char *value);
/* A member whose value is a string, and a comma. NULL stands for "". */
void json_field(FILE *out, const char *key, const char *value);

#endif

/* SPDX-License-Identifier: MIT */
/* The kernel's own type information (BTF), and the facts that the modules cannot get from headers. */
#ifndef TYPES_H
#define TYPES_H

#include <stdbool.h>
#include <stdio.h>

#include "btf.h"

#define TYPES_FOLDER "/sys/kernel/btf/"

/* NULL where there is none. The caller frees a module's. */
struct btf *types_of_kernel(void);
struct btf *types_of_module(const char *module);
const struct btf_type *types_bare(const struct btf *btf, unsigned int id);
/* Whether the type is what this word of kmod/hook.h stands for. */
bool types_match(const struct btf *btf, unsigned int id, const char *word);
void types_json_drop_reasons(FILE *out);
int types_vhost_work(void);

static inline const char *types_name(const struct btf *btf, const struct btf_type *type)
{
	return btf_string(btf, type->name_off);
}

#endif

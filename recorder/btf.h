/* SPDX-License-Identifier: MIT */
/*
 * Reads a file of /sys/kernel/btf. libbpf would, but it needs libelf, which
 * newer distributions do not ship in a form that links statically.
 */
#ifndef BTF_H
#define BTF_H

#include <linux/btf.h>
#include <stdbool.h>

/* The build's headers may be older than the node's kernel. */
enum btf_kind {
	KIND_VOID, KIND_INT, KIND_PTR, KIND_ARRAY, KIND_STRUCT, KIND_UNION, KIND_ENUM, KIND_FWD, KIND_TYPEDEF,
	KIND_VOLATILE, KIND_CONST, KIND_RESTRICT, KIND_FUNC, KIND_FUNC_PROTO, KIND_VAR, KIND_DATASEC, KIND_FLOAT,
	KIND_DECL_TAG, KIND_TYPE_TAG, KIND_ENUM64, KINDS
};

/* A module's types and strings go on from where those of its base, the kernel, end. */
struct btf {
	const struct btf *base;
	unsigned int first_id, end_id, first_string, end_string;
	const struct btf_type **types;
	const char *strings;
	char *file;
};

/* NULL if there is no such file, or it has a kind of type that we do not know. */
struct btf *btf_read(const char *path, const struct btf *base);
void btf_free(struct btf *btf);
/* Out of range, these give void and "". */
const struct btf_type *btf_type_of(const struct btf *btf, unsigned int id);
const char *btf_string(const struct btf *btf, unsigned int offset);

static inline enum btf_kind btf_kind_of(const struct btf_type *type)
{
	return type->info >> 24 & 0x7f;
}

/* Of members, parameters or values, which follow the type. */
static inline unsigned int btf_count(const struct btf_type *type)
{
	return type->info & 0xffffff;
}

static inline unsigned int btf_parameter(const struct btf_type *prototype, unsigned int index)
{
	return ((const struct btf_param *)(prototype + 1))[index].type;
}

#endif

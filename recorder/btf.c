// SPDX-License-Identifier: MIT
#include <stdlib.h>

#include "btf.h"
#include "util.h"

/* The bytes that follow a type: so many in all, or so many for each member. */
static const struct {
	unsigned char fixed, each;
} sizes[KINDS] = {
	[KIND_INT] = { 4, 0 }, [KIND_ARRAY] = { 12, 0 }, [KIND_STRUCT] = { 0, 12 }, [KIND_UNION] = { 0, 12 },
	[KIND_ENUM] = { 0, 8 }, [KIND_FUNC_PROTO] = { 0, 8 }, [KIND_VAR] = { 4, 0 }, [KIND_DATASEC] = { 0, 12 },
	[KIND_DECL_TAG] = { 4, 0 }, [KIND_ENUM64] = { 0, 12 },
};

static bool index_types(struct btf *btf, const char *at, size_t left)
{
	btf->types = allocated(calloc(left / sizeof(struct btf_type) + 1, sizeof(*btf->types)));
	while (left >= sizeof(struct btf_type)) {
		const struct btf_type *type = (const void *)at;
		enum btf_kind kind = btf_kind_of(type);
		size_t size;

		if (kind >= KINDS)
			return false;
		size = sizeof(*type) + sizes[kind].fixed + sizes[kind].each * (size_t)btf_count(type);
		if (size > left)
			return false;
		btf->types[btf->end_id++ - btf->first_id] = type;
		at += size;
		left -= size;
	}
	return !left;
}

struct btf *btf_read(const char *path, const struct btf *base)
{
	struct btf *btf = allocated(calloc(1, sizeof(*btf)));
	const struct btf_header *header;
	size_t size = 0;

	btf->file = read_file(path, &size);
	header = (const void *)btf->file;
	if (header && size >= sizeof(*header) && header->magic == BTF_MAGIC &&
	    (size_t)header->hdr_len + header->type_off + header->type_len <= size &&
	    (size_t)header->hdr_len + header->str_off + header->str_len <= size) {
		btf->base = base;
		btf->first_id = btf->end_id = base ? base->end_id : 1;
		btf->first_string = base ? base->end_string : 0;
		btf->end_string = btf->first_string + header->str_len;
		btf->strings = btf->file + header->hdr_len + header->str_off;
		if (index_types(btf, btf->file + header->hdr_len + header->type_off, header->type_len))
			return btf;
	}
	btf_free(btf);
	return NULL;
}

void btf_free(struct btf *btf)
{
	if (!btf)
		return;
	free(btf->types);
	free(btf->file);
	free(btf);
}

const struct btf_type *btf_type_of(const struct btf *btf, unsigned int id)
{
	static const struct btf_type nothing;

	if (id < btf->first_id)
		return btf->base ? btf_type_of(btf->base, id) : &nothing;
	return id < btf->end_id ? btf->types[id - btf->first_id] : &nothing;
}

const char *btf_string(const struct btf *btf, unsigned int offset)
{
	if (offset < btf->first_string)
		return btf_string(btf->base, offset);
	return offset < btf->end_string ? btf->strings + offset - btf->first_string : "";
}

// SPDX-License-Identifier: MIT
#include <stdlib.h>
#include <string.h>

#include "json.h"
#include "types.h"
#include "util.h"

struct btf *types_of_kernel(void)
{
	static struct btf *kernel;
	static bool tried;

	if (!tried)
		kernel = btf_read(TYPES_FOLDER "vmlinux", NULL);
	tried = true;
	return kernel;
}

struct btf *types_of_module(const char *module)
{
	char *path = text(TYPES_FOLDER "%s", module);
	struct btf *btf = types_of_kernel() ? btf_read(path, types_of_kernel()) : NULL;

	free(path);
	return btf;
}

static bool is_alias(enum btf_kind kind)
{
	return kind == KIND_TYPEDEF || kind == KIND_VOLATILE || kind == KIND_CONST || kind == KIND_RESTRICT ||
	       kind == KIND_TYPE_TAG;
}

const struct btf_type *types_bare(const struct btf *btf, unsigned int id)
{
	const struct btf_type *type = btf_type_of(btf, id);

	while (is_alias(btf_kind_of(type)))
		type = btf_type_of(btf, type->type);
	return type;
}

bool types_match(const struct btf *btf, unsigned int id, const char *word)
{
	const struct btf_type *type = types_bare(btf, id);
	size_t length;

	if (!strcmp(word, "number"))
		return btf_kind_of(type) == KIND_INT || btf_kind_of(type) == KIND_ENUM ||
		       btf_kind_of(type) == KIND_ENUM64;
	word += *word == '~';
	length = strcspn(word, "*");
	for (const char *star = word + length;; star++) {
		if (btf_kind_of(type) != KIND_PTR)
			return false;
		type = types_bare(btf, type->type);
		if (!*star)
			break;
	}
	return !strcmp(word, "void") ||
	       (!strncmp(types_name(btf, type), word, length) && !types_name(btf, type)[length]);
}

static void reasons_json(FILE *out, const struct btf *btf, const char **separator)
{
	static const char prefix[] = "SKB_DROP_REASON_";

	for (unsigned int id = btf->first_id; id < btf->end_id; id++) {
		const struct btf_type *type = btf_type_of(btf, id);
		const char *suffix = btf_kind_of(type) == KIND_ENUM ? strchr(types_name(btf, type), '_') : NULL;
		const struct btf_enum *values = (const void *)(type + 1);
		bool core = suffix && !strcmp(types_name(btf, type), "skb_drop_reason");

		for (unsigned int i = 0; suffix && !strcmp(suffix, "_drop_reason") && i < btf_count(type); i++) {
			const char *name = btf_string(btf, values[i].name_off);
			unsigned int number = values[i].val;

			/* A subsystem's own reasons have its number in their high half. */
			if (core ? strncmp(name, prefix, strlen(prefix)) : *name == '_' || !(number >> 16))
				continue;
			fprintf(out, "%s\"%u\": ", *separator, number);
			json_string(out, core ? name + strlen(prefix) : name);
			*separator = ", ";
		}
	}
}

void types_json_drop_reasons(FILE *out)
{
	struct btf *module = types_of_module("openvswitch");
	const char *separator = "";

	fputs("\"drop_reasons\": {", out);
	if (types_of_kernel())
		reasons_json(out, types_of_kernel(), &separator);
	if (module)
		reasons_json(out, module, &separator);
	fputs("}, ", out);
	btf_free(module);
}

static const struct btf_type *find_struct(const struct btf *btf, const char *name)
{
	for (unsigned int id = 1; btf && id < btf->end_id; id++) {
		const struct btf_type *type = btf_type_of(btf, id);

		if (btf_kind_of(type) == KIND_STRUCT && !strcmp(types_name(btf, type), name))
			return type;
	}
	return NULL;
}

int types_vhost_work(void)
{
	struct btf *module = types_of_module("vhost"), *btf = module ?: types_of_kernel();
	const struct btf_type *type = find_struct(btf, "vhost_poll");
	int distance = 0, found = 0;

	for (unsigned int i = 0; type && i < btf_count(type); i++) {
		const struct btf_member *member = (const struct btf_member *)(type + 1) + i;
		const char *name = btf_string(btf, member->name_off);
		int sign = !strcmp(name, "work") - !strcmp(name, "wait");

		distance += sign * (int)BTF_MEMBER_BIT_OFFSET(member->offset) / 8;
		found += !!sign;
	}
	btf_free(module);
	return found == 2 ? distance : 0;
}

// SPDX-License-Identifier: MIT
#include <bpf/libbpf.h>
#include <stdlib.h>
#include <string.h>

#include "json.h"
#include "types.h"
#include "util.h"

struct btf *types_of_kernel(void)
{
	static struct btf *kernel;
	static bool tried;

	if (!tried) {
		libbpf_set_print(NULL);
		kernel = btf__parse_raw(TYPES_FOLDER "vmlinux");
	}
	tried = true;
	return kernel;
}

struct btf *types_of_module(const char *module)
{
	char *path = text(TYPES_FOLDER "%s", module);
	struct btf *btf = types_of_kernel() ? btf__parse_raw_split(path, types_of_kernel()) : NULL;

	free(path);
	return btf;
}

unsigned int types_first(const struct btf *btf)
{
	return btf == types_of_kernel() ? 1 : btf__type_cnt(types_of_kernel());
}

const struct btf_type *types_bare(const struct btf *btf, unsigned int id)
{
	const struct btf_type *type = btf__type_by_id(btf, id);

	while (btf_is_mod(type) || btf_is_typedef(type))
		type = btf__type_by_id(btf, type->type);
	return type;
}

bool types_match(const struct btf *btf, unsigned int id, const char *word)
{
	const struct btf_type *type = types_bare(btf, id);
	size_t length;

	if (!strcmp(word, "number"))
		return btf_is_int(type) || btf_is_any_enum(type);
	word += *word == '~';
	length = strcspn(word, "*");
	for (const char *star = word + length;; star++) {
		if (!btf_is_ptr(type))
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

	for (unsigned int id = types_first(btf), count = btf__type_cnt(btf); id < count; id++) {
		const struct btf_type *type = btf__type_by_id(btf, id);
		const char *suffix = btf_is_enum(type) ? strchr(types_name(btf, type), '_') : NULL;
		bool core = suffix && !strcmp(types_name(btf, type), "skb_drop_reason");

		for (unsigned int i = 0; suffix && !strcmp(suffix, "_drop_reason") && i < btf_vlen(type); i++) {
			const char *name = btf__name_by_offset(btf, btf_enum(type)[i].name_off);
			unsigned int number = btf_enum(type)[i].val;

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
	btf__free(module);
}

int types_vhost_work(void)
{
	struct btf *module = types_of_module("vhost"), *btf = module ?: types_of_kernel();
	int id = btf ? btf__find_by_name_kind(btf, "vhost_poll", BTF_KIND_STRUCT) : -1, distance = 0, found = 0;
	const struct btf_type *type = id > 0 ? btf__type_by_id(btf, id) : NULL;

	for (unsigned int i = 0; type && i < btf_vlen(type); i++) {
		const char *name = btf__name_by_offset(btf, btf_members(type)[i].name_off);
		int sign = !strcmp(name, "work") - !strcmp(name, "wait");

		distance += sign * (int)btf_member_bit_offset(type, i) / 8;
		found += !!sign;
	}
	btf__free(module);
	return found == 2 ? distance : 0;
}

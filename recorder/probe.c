// SPDX-License-Identifier: MIT
/* Checks a --probe against the kernel's own type information. */
#include <bpf/btf.h>
#include <bpf/libbpf.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "recorder.h"

#define VMLINUX "/sys/kernel/btf/vmlinux"

static const struct btf_type *bare(const struct btf *btf, unsigned int id)
{
	const struct btf_type *type = btf__type_by_id(btf, id);

	while (btf_is_mod(type) || btf_is_typedef(type))
		type = btf__type_by_id(btf, type->type);
	return type;
}

static bool is_skb(const struct btf *btf, unsigned int id)
{
	const struct btf_type *type = bare(btf, id);

	return btf_is_ptr(type) && !strcmp(btf__name_by_offset(btf, bare(btf, type->type)->name_off), "sk_buff");
}

/* Looks among the types from `first` on. Returns 0 if the function is not there. */
static unsigned int search(const struct btf *btf, unsigned int first, const char *function, unsigned int wanted)
{
	for (unsigned int id = first; id < btf__type_cnt(btf); id++) {
		const struct btf_type *type = btf__type_by_id(btf, id);

		if (!btf_is_func(type) || strcmp(btf__name_by_offset(btf, type->name_off), function))
			continue;
		type = btf__type_by_id(btf, type->type);
		for (unsigned int n = 1; n <= btf_vlen(type) && n <= 6; n++)
			if ((!wanted || n == wanted) && is_skb(btf, btf_params(type)[n - 1].type))
				return n;
		if (wanted)
			die(EXIT_USAGE, "--probe %s:%u: that argument is no struct sk_buff *; leave the number out",
			    function, wanted);
		die(EXIT_USAGE, "--probe %s: it takes no struct sk_buff *; name a function that does", function);
	}
	return 0;
}

unsigned int probe_argument(const char *function, unsigned int wanted)
{
	static struct btf *kernel;
	unsigned int argument;
	glob_t modules = {};

	libbpf_set_print(NULL);
	kernel = kernel ?: btf__parse_raw(VMLINUX);
	if (!kernel && !wanted)
		die(EXIT_USAGE, "--probe %s: " VMLINUX " cannot be read; give the skb's place, as in %s:1",
		    function, function);
	/* The module never follows the argument, so a wrong one is harmless. */
	if (!kernel)
		return wanted;
	argument = search(kernel, 1, function, wanted);
	glob("/sys/kernel/btf/*", 0, NULL, &modules);
	for (size_t i = 0; !argument && i < modules.gl_pathc; i++) {
		const char *path = modules.gl_pathv[i];
		struct btf *module = strcmp(path, VMLINUX) ? btf__parse_raw_split(path, kernel) : NULL;

		if (module)
			argument = search(module, btf__type_cnt(kernel), function, wanted);
		btf__free(module);
	}
	globfree(&modules);
	if (!argument)
		die(EXIT_USAGE, "--probe %s: no such function in this kernel or its loaded modules; it may be inlined",
		    function);
	return argument;
}

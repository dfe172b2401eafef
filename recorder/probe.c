// SPDX-License-Identifier: MIT
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "probe.h"
#include "types.h"
#include "util.h"

/* Returns 0 if the function is not there. */
static unsigned int search(const struct btf *btf, const char *function, unsigned int wanted)
{
	for (unsigned int id = btf->first_id; id < btf->end_id; id++) {
		const struct btf_type *type = btf_type_of(btf, id);

		if (btf_kind_of(type) != KIND_FUNC || strcmp(types_name(btf, type), function))
			continue;
		type = btf_type_of(btf, type->type);
		for (unsigned int n = 1; n <= btf_count(type) && n <= 6; n++)
			if ((!wanted || n == wanted) && types_match(btf, btf_parameter(type, n - 1), "sk_buff"))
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
	unsigned int argument;
	glob_t modules = {};

	if (!types_of_kernel() && !wanted)
		die(EXIT_USAGE, "--probe %s: " TYPES_FOLDER "vmlinux cannot be read; give the skb's place, as in %s:1",
		    function, function);
	/* The module never follows the argument, so a wrong one is harmless. */
	if (!types_of_kernel())
		return wanted;
	argument = search(types_of_kernel(), function, wanted);
	glob(TYPES_FOLDER "*", 0, NULL, &modules);
	for (size_t i = 0; !argument && i < modules.gl_pathc; i++) {
		const char *name = modules.gl_pathv[i] + strlen(TYPES_FOLDER);
		struct btf *module = strcmp(name, "vmlinux") ? types_of_module(name) : NULL;

		if (module)
			argument = search(module, function, wanted);
		btf_free(module);
	}
	globfree(&modules);
	if (!argument)
		die(EXIT_USAGE, "--probe %s: no such function in this kernel or its loaded modules; it may be inlined",
		    function);
	return argument;
}

// SPDX-License-Identifier: MIT
/*
 * Decides which hooks the modules may attach. One that follows an argument of
 * another type than it expects could crash the kernel. kmod/hook.h has the words.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <xxhash.h>

#include "hooks.h"
#include "json.h"
#include "rings.h"
#include "status.h"
#include "types.h"
#include "util.h"

#define TRACEPOINT_TYPE "btf_trace_"

struct hook {
	struct hook_line line;
	uint64_t hash;
	bool described;		/* the kernel or module that should have it has BTF */
	bool found;
	char *difference;
};

struct refusal {
	struct refusal *next;
	char *name, *reason;
	bool told;
};

static struct refusal *refusals;

static uint64_t hash_of(const char *name)
{
	return XXH3_64bits(name, strlen(name));
}

/* A tracepoint's prototype has the handler's own data first. */
static char *compare(const struct btf *btf, const struct btf_type *prototype, const struct hook_line *line)
{
	char *takes = text("%s", line->takes), *rest = takes, *word, *difference = NULL;

	for (unsigned int n = 1; !difference && (word = strsep(&rest, ",")); n++) {
		unsigned int index = n - 1 + line->tracepoint;

		if (strcmp(word, "_") && strcmp(word, "-") &&
		    (index >= btf_count(prototype) || !types_match(btf, btf_parameter(prototype, index), word)))
			difference = text("its argument %u is no %s in this kernel", n, word + (*word == '~'));
	}
	free(takes);
	return difference;
}

/* Where several functions have one name, all must fit. */
static void look_in(const struct btf *btf, struct hook *hooks, size_t count)
{
	bool wanted[4096] = {};

	for (size_t i = 0; i < count; i++)
		wanted[hooks[i].hash % sizeof(wanted)] = true;
	for (unsigned int id = btf->first_id; id < btf->end_id; id++) {
		const struct btf_type *type = btf_type_of(btf, id);
		const char *name;
		bool tracepoint;

		if (btf_kind_of(type) != KIND_FUNC && btf_kind_of(type) != KIND_TYPEDEF)
			continue;
		name = types_name(btf, type);
		tracepoint = btf_kind_of(type) == KIND_TYPEDEF;
		if (tracepoint && strncmp(name, TRACEPOINT_TYPE, strlen(TRACEPOINT_TYPE)))
			continue;
		name += tracepoint ? strlen(TRACEPOINT_TYPE) : 0;
		if (!wanted[hash_of(name) % sizeof(wanted)])
			continue;
		type = types_bare(btf, tracepoint ? types_bare(btf, id)->type : type->type);
		for (struct hook *hook = hooks; hook < hooks + count; hook++) {
			if (hook->line.tracepoint != tracepoint || strcmp(hook->line.name, name))
				continue;
			hook->found = true;
			hook->difference = hook->difference ?: compare(btf, type, &hook->line);
		}
	}
}

static void look_in_modules(struct hook *hooks, size_t count)
{
	for (struct hook *hook = hooks; hook < hooks + count; hook++) {
		struct btf *btf = hook->described || hook->found ? NULL : types_of_module(hook->line.module);

		if (!btf)
			continue;
		look_in(btf, hooks, count);
		for (size_t i = 0; i < count; i++)
			hooks[i].described |= !strcmp(hooks[i].line.module, hook->line.module);
		btf_free(btf);
	}
}

static bool follows_an_argument(const char *takes)
{
	for (const char *word = takes; word; word = strchr(word, ',') ? strchr(word, ',') + 1 : NULL) {
		size_t length = strcspn(word, ",");

		if (length > 1 && *word != '~' && strncmp(word, "number", length))
			return true;
	}
	return false;
}

/* Those whose prototypes have all been compared with the hooks'. docs/install.md lists them. */
static bool is_known_series(void)
{
	static const char *const series[] = { "5.10.", "6.1.", "6.12.", "7.3." };
	struct utsname system;

	uname(&system);
	for (size_t i = 0; i < sizeof(series) / sizeof(*series); i++)
		if (!strncmp(system.release, series[i], strlen(series[i])))
			return true;
	return !strncmp(system.release, "4.18.0-", 7) && strstr(system.release, ".el8");
}

/* NULL if the hook may be attached. */
static char *objection(const struct hook *hook, bool clang)
{
	if (hook->difference)
		return hook->difference;
	if (!follows_an_argument(hook->line.takes) || hook->line.declared)
		return NULL;
	if (clang && !hook->line.tracepoint)
		return text("Clang may have changed its arguments, which BTF would not show");
	if (hook->found || (!hook->described && is_known_series()))
		return NULL;
	return text("neither BTF nor the kernel's headers say what it takes");
}

static void remember(const char *name, char *reason)
{
	struct refusal *refusal = allocated(malloc(sizeof(*refusal)));

	*refusal = (struct refusal){ refusals, text("%s", name), reason, false };
	refusals = refusal;
}

void hooks_check(const char *state)
{
	char *version = read_line("/proc/version");
	struct hook *hooks = NULL;
	struct hook_line line;
	size_t count = 0;

	for (unsigned int index = 0; status_hook(index, &line); index++) {
		if (state && strcmp(line.state, state))
			continue;
		hooks = allocated(reallocarray(hooks, count + 1, sizeof(*hooks)));
		hooks[count++] = (struct hook){
			line, hash_of(line.name), .described = types_of_kernel() && !*line.module,
		};
	}
	if (types_of_kernel()) {
		look_in(types_of_kernel(), hooks, count);
		look_in_modules(hooks, count);
	}
	for (const struct hook *hook = hooks; hook < hooks + count; hook++) {
		char *reason = objection(hook, version && strstr(version, "clang"));

		if (reason && hook->line.essential)
			die(EXIT_FAILURE, "nothing can be traced without the hook on %s, but %s; use a newer release, "
			    "or a kernel with CONFIG_DEBUG_INFO_BTF", hook->line.name, reason);
		if (reason)
			remember(hook->line.name, reason);
		rings_answer(&hook->line, !reason);
	}
	free(hooks);
	free(version);
}

/* Only those that this kernel has, and that the recording wants, are worth a word. */
void hooks_report(void)
{
	struct hook_line line;

	for (unsigned int index = 0; status_hook(index, &line); index++) {
		struct refusal *refusal = refusals;

		while (refusal && strcmp(refusal->name, line.name))
			refusal = refusal->next;
		if (!refusal || refusal->told || strcmp(line.state, "refused"))
			continue;
		refusal->told = true;
		say("the hook on %s is left out, since %s; going on without it", refusal->name, refusal->reason);
	}
}

void hooks_json(FILE *out)
{
	const char *separator = "";

	fputs("\"refused_hooks\": {", out);
	for (const struct refusal *refusal = refusals; refusal; refusal = refusal->next) {
		if (!refusal->told)
			continue;
		fprintf(out, "%s\"%s\": ", separator, refusal->name);
		json_string(out, refusal->reason);
		separator = ", ";
	}
	fputs("}, ", out);
}

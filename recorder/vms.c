// SPDX-License-Identifier: MIT
#include <glob.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "json.h"
#include "util.h"
#include "vms.h"

static glob_t matches(char *pattern)
{
	glob_t found = {};

	glob(pattern, 0, NULL, &found);
	free(pattern);
	return found;
}

static bool link_target(const char *path, char *target, size_t size)
{
	ssize_t length = readlink(path, target, size - 1);

	target[length > 0 ? length : 0] = 0;
	return length > 0;
}

/* QEMU's -name takes "NAME" or "guest=NAME,debug-threads=on". */
static void name_json(FILE *out, int pid)
{
	char *path = text("/proc/%d/cmdline", pid), *name = NULL, *words;
	size_t size = 0;

	words = read_file(path, &size);
	for (char *word = words; word && word < words + size && !name; word += strlen(word) + 1)
		if ((!strcmp(word, "-name") || !strcmp(word, "--name")) && word + strlen(word) + 1 < words + size)
			name = word + strlen(word) + 1;
	if (name) {
		name += strncmp(name, "guest=", 6) ? 0 : 6;
		name[strcspn(name, ",")] = 0;
	}
	json_field(out, "name", name);
	free(words);
	free(path);
}

static void namespace_json(FILE *out, int pid)
{
	char *path = text("/proc/%d/ns/net", pid);
	struct stat file;

	if (!stat(path, &file))
		fprintf(out, "\"netns\": %lu, ", file.st_ino);
	free(path);
}

static bool tap_name(int pid, const char *descriptor, char name[IF_NAMESIZE])
{
	char target[64], *path, *info, *line;
	unsigned int index;
	bool found;

	if (!link_target(descriptor, target, sizeof(target)))
		return false;
	if (sscanf(target, "/dev/tap%u", &index) == 1)
		return if_indextoname(index, name);
	if (strcmp(target, "/dev/net/tun"))
		return false;
	path = text("/proc/%d/fdinfo%s", pid, strrchr(descriptor, '/'));
	info = read_file(path, NULL);
	line = info ? strstr(info, "iff:\t") : NULL;
	found = line && sscanf(line, "iff: %15s", name) == 1;
	free(info);
	free(path);
	return found;
}

static void taps_json(FILE *out, int pid)
{
	glob_t descriptors = matches(text("/proc/%d/fd/*", pid));
	char (*names)[IF_NAMESIZE] = allocated(calloc(descriptors.gl_pathc + 1, IF_NAMESIZE));
	size_t count = 0;

	fputs("\"taps\": [", out);
	for (size_t i = 0; i < descriptors.gl_pathc; i++) {
		size_t earlier = 0;

		if (!tap_name(pid, descriptors.gl_pathv[i], names[count]))
			continue;
		/* A tap has a descriptor for each queue. */
		while (strcmp(names[earlier], names[count]))
			earlier++;
		if (earlier < count)
			continue;
		fputs(count ? ", " : "", out);
		json_string(out, names[count++]);
	}
	fputs("], ", out);
	free(names);
	globfree(&descriptors);
}

static void number_file_json(FILE *out, const char *key, const char *folder, const char *name)
{
	char *path = text("%s/%s", folder, name), *value = read_line(path);

	if (value && *value && strspn(value, "-0123456789") == strlen(value))
		fprintf(out, ", \"%s\": %s", key, value);
	free(value);
	free(path);
}

static void vcpus_json(FILE *out, int pid)
{
	glob_t folders = matches(text("/sys/kernel/debug/kvm/%d-*/vcpu[0-9]*/tsc-offset", pid));

	fputs("\"vcpus\": [", out);
	for (size_t i = 0; i < folders.gl_pathc; i++) {
		char *folder = folders.gl_pathv[i];

		*strrchr(folder, '/') = 0;
		fprintf(out, "%s{\"id\": %d", i ? ", " : "", atoi(strrchr(folder, '/') + strlen("/vcpu")));
		number_file_json(out, "tid", folder, "pid");
		number_file_json(out, "tsc_offset", folder, "tsc-offset");
		number_file_json(out, "tsc_ratio", folder, "tsc-scaling-ratio");
		number_file_json(out, "tsc_frac_bits", folder, "tsc-scaling-ratio-frac-bits");
		fputc('}', out);
	}
	fputs("]", out);
	globfree(&folders);
}

/* Without debugfs, the VMs are found the slow way, by the descriptors of every process. */
void vms_json(FILE *out)
{
	bool debugfs = !access("/sys/kernel/debug/kvm", R_OK);
	glob_t found = {};
	int last = 0, pid;

	if (!access("/sys/module/timecapsule_kvm", F_OK))
		found = matches(text(debugfs ? "/sys/kernel/debug/kvm/[0-9]*-*" : "/proc/[0-9]*/fd/*"));
	fputs("\"vms\": [", out);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		const char *path = found.gl_pathv[i];
		char target[64];

		if (!debugfs && (!link_target(path, target, sizeof(target)) || strcmp(target, "anon_inode:kvm-vm")))
			continue;
		pid = atoi(path + strcspn(path, "0123456789"));
		if (pid == last)
			continue;
		fprintf(out, "%s{\"pid\": %d, ", last ? ", " : "", pid);
		name_json(out, pid);
		namespace_json(out, pid);
		taps_json(out, pid);
		vcpus_json(out, pid);
		fputc('}', out);
		last = pid;
	}
	fputs("], ", out);
	globfree(&found);
}

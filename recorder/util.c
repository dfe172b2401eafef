// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "util.h"

void say(const char *format, ...)
{
	char line[1024];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	fprintf(stderr, "%s\n", line);
}

void die(int status, const char *format, ...)
{
	char line[1024];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	say("timecapsule-recorder: %s", line);
	exit(status);
}

void *allocated(void *pointer)
{
	if (!pointer)
		die(EXIT_FAILURE, "out of memory");
	return pointer;
}

char *text(const char *format, ...)
{
	va_list arguments;
	char *result;

	va_start(arguments, format);
	if (vasprintf(&result, format, arguments) < 0)
		result = NULL;
	va_end(arguments);
	return allocated(result);
}

char *read_file(const char *path, size_t *size)
{
	int file = open(path, O_RDONLY | O_CLOEXEC);
	size_t used = 0, room = 0;
	char *content = NULL;
	ssize_t got;

	if (file < 0)
		return NULL;
	do {
		if (used + 1 >= room)
			content = allocated(realloc(content, room = 2 * room + 4096));
		got = read(file, content + used, room - used - 1);
		used += got > 0 ? got : 0;
	} while (got > 0);
	close(file);
	if (got < 0) {
		free(content);
		return NULL;
	}
	content[used] = 0;
	if (size)
		*size = used;
	return content;
}

char *read_line(const char *path)
{
	char *content = read_file(path, NULL);

	if (content)
		content[strcspn(content, "\n")] = 0;
	return content;
}

bool is_capture(const char *path)
{
	char start[sizeof(CAPTURE_MAGIC)] = "";
	int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	bool found;

	if (file < 0)
		return false;
	found = pread(file, start, sizeof(start) - 1, 0) > 0 && !strcmp(start, CAPTURE_MAGIC);
	close(file);
	return found;
}

uint64_t monotonic_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

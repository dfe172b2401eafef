// SPDX-License-Identifier: MIT
#include <ctype.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "recorder.h"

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
	capture_discard();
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

uint64_t monotonic_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

bool cpus_parse(const char *list, struct cpus *cpus)
{
	char *end;

	*cpus = (struct cpus){};
	for (; isdigit((unsigned char)*list); list = end + 1) {
		unsigned long first = strtoul(list, &end, 10), last = first;

		if (*end == '-' && isdigit((unsigned char)end[1]))
			last = strtoul(end + 1, &end, 10);
		if (first > last || last >= TC_MAX_CPUS)
			return false;
		for (; first <= last; first++)
			cpus->words[first / 64] |= 1ULL << first % 64;
		if (*end != ',')
			return !*end;
	}
	return false;
}

/* Names are bytes, and JSON must be UTF-8: a byte that is not part of a character becomes U+FFFD. */
void json_string(FILE *out, const char *value)
{
	const char *end = value + strlen(value);

	fputc('"', out);
	while (value < end) {
		unsigned char first = *value, second = value[1];
		int length = first < 0x80 ? 1 : first < 0xc2 ? 0 : first < 0xe0 ? 2 : first < 0xf0 ? 3 :
			     first < 0xf5 ? 4 : 0;

		for (int i = 1; i < length; i++)
			if ((value[i] & 0xc0) != 0x80)
				length = 0;
		if ((first == 0xe0 && second < 0xa0) || (first == 0xed && second > 0x9f) ||
		    (first == 0xf0 && second < 0x90) || (first == 0xf4 && second > 0x8f))
			length = 0;
		if (!length || first < 0x20 || first == '"' || first == '\\')
			fprintf(out, "\\u%04x", length ? first : 0xfffd);
		else
			fwrite(value, 1, length, out);
		value += length ?: 1;
	}
	fputc('"', out);
}

void json_field(FILE *out, const char *key, const char *value)
{
	fprintf(out, "\"%s\": ", key);
	json_string(out, value ?: "");
	fputs(", ", out);
}

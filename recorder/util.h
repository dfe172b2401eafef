/* SPDX-License-Identifier: MIT */
/* Messages, memory, small files and the time. */
#ifndef UTIL_H
#define UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXIT_USAGE	2
#define CAPTURE_MAGIC	"TCAPSULE"
#define NS_PER_S	1000000000ULL

void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
void die(int status, const char *format, ...) __attribute__((noreturn, format(printf, 2, 3)));
char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocated(void *pointer);
/* The whole file and a zero, or NULL. */
char *read_file(const char *path, size_t *size);
char *read_line(const char *path);
bool is_capture(const char *path);
uint64_t monotonic_ns(void);

#endif

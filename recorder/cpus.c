// SPDX-License-Identifier: MIT
#include <ctype.h>
#include <stdlib.h>

#include "cpus.h"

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

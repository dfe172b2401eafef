// SPDX-License-Identifier: MIT
#include <string.h>

#include "json.h"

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

// SPDX-License-Identifier: MIT
/* The kernel's capsule parser under libFuzzer. Any bytes must be safe, and sound capsules must pass. */
#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define __packed __attribute__((packed))
#include "../../kmod/capsule_format.h"

/* RFC 1071, written out apart from the code under test. */
static unsigned int internet_sum(const uint8_t *bytes, size_t size)
{
	unsigned int sum = 0;

	for (size_t i = 0; i < size; i++)
		sum += i % 2 ? bytes[i] : bytes[i] << 8;
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return sum;
}

static void read_anything(const uint8_t *data, size_t size)
{
	const struct tc_capsule *capsule = (const void *)data;

	if (tc_capsule_check(capsule, size) != TC_CAPSULE_VALID)
		return;
	assert(capsule->count <= TC_CAPSULE_STAMPS && tc_capsule_size(capsule->count) <= size);
	assert(capsule->hop + 1 < 16);
	assert(internet_sum(data, tc_capsule_size(capsule->count)) == 0xffff);
}

static void write_and_damage(const uint8_t *data, size_t size)
{
	__u64 words[2 + TC_CAPSULE_STAMPS] = {};
	unsigned int count, hop, length, bit;
	uint8_t *bytes;

	memcpy(words, data, size < sizeof(words) ? size : sizeof(words));
	count = words[1] % (TC_CAPSULE_STAMPS + 1);
	hop = (words[1] >> 8) % (TC_CAPSULE_LAST_HOP + 1);
	for (unsigned int i = 2; i < 2 + count; i++)
		words[i] = tc_stamp_pack((words[i] >> 60) % (hop + 1), words[i] >> 52, words[i]);
	length = tc_capsule_size(count);
	bytes = malloc(length);
	tc_capsule_write((void *)bytes, words[0], hop, words[1] >> 16 & 3, words[1] >> 24, words + 2, count);

	assert(internet_sum(bytes, length) == 0xffff);
	assert(tc_capsule_check((void *)bytes, length) == TC_CAPSULE_VALID);
	assert(tc_capsule_journey((void *)bytes) == (words[0] & 0xffffffffffff));
	assert(!memcmp(bytes + TC_CAPSULE_HEADER, words + 2, 8 * count));
	assert(tc_capsule_check((void *)bytes, length - 1) != TC_CAPSULE_VALID);
	/* A flipped count names a shorter capsule, whose sum may be zero by chance. */
	bit = (words[1] >> 32) % (8 * length);
	bytes[bit / 8] ^= 1 << bit % 8;
	read_anything(bytes, length);
	assert(bit / 8 == 3 || tc_capsule_check((void *)bytes, length) != TC_CAPSULE_VALID);
	free(bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	read_anything(data, size);
	if (size)
		write_and_damage(data, size);
	return 0;
}

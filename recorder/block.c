// SPDX-License-Identifier: MIT
/*
 * The recorder's instructions are part of what tracing costs, and most of those in
 * user space go on copying and hashing records. So with AVX2 both are done in one
 * pass, by XXH3's loop for long inputs with a store added. The result is XXH3's.
 */
#define XXH_INLINE_ALL
#include <immintrin.h>
#include <stddef.h>
#include <string.h>
#include <xxhash.h>

#include "block.h"

#define AVX2		__attribute__((target("avx2")))
#define AVX2_INLINE	__attribute__((target("avx2"), always_inline)) inline

/* XXH3's terms. A stripe is two vectors, and the state is scrambled after each round of stripes. */
#define LONGEST_SHORT	240
#define STRIPE		64
#define ROUND		(16 * STRIPE)
#define SECRET		192
#define SECRET_STEP	8
#define SECRET_SCRAMBLE	(SECRET - STRIPE)
#define SECRET_LAST	(SECRET - STRIPE - 7)
#define SECRET_MERGE	11

/* XXH3 adds each word to its neighbour's accumulator. Here words are summed, and change places once a round. */
struct state {
	__m256i accumulators[2], sums[2];
};

static AVX2_INLINE __m256i load(const char *from)
{
	return _mm256_loadu_si256((const __m256i *)from);
}

static AVX2_INLINE void take_stripe(struct state *state, char *to, const char *from, const char *secret)
{
#pragma GCC unroll 2
	for (int i = 0; i < 2; i++) {
		__m256i words = load(from + 32 * i), keyed;

		/* These keep the compiler from loading twice, and from regrouping the sums until they spill. */
		asm("" : "+x"(words));
		_mm256_storeu_si256((__m256i *)to + i, words);
		keyed = words ^ load(secret + 32 * i);
		state->sums[i] += words;
		state->accumulators[i] += _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
		asm("" : "+x"(state->sums[i]), "+x"(state->accumulators[i]));
	}
}

static AVX2_INLINE __m256i total(const struct state *state, int i)
{
	return state->accumulators[i] + _mm256_shuffle_epi32(state->sums[i], _MM_SHUFFLE(1, 0, 3, 2));
}

static AVX2_INLINE void scramble(struct state *state, const char *secret)
{
	const __m256i prime = _mm256_set1_epi32(XXH_PRIME32_1);

#pragma GCC unroll 2
	for (int i = 0; i < 2; i++) {
		__m256i words = total(state, i);

		words ^= _mm256_srli_epi64(words, 47) ^ load(secret + 32 * i);
		state->accumulators[i] = _mm256_mul_epu32(words, prime) +
					 _mm256_slli_epi64(_mm256_mul_epu32(_mm256_srli_epi64(words, 32), prime), 32);
		state->sums[i] = _mm256_setzero_si256();
	}
}

static AVX2 uint64_t hash_and_copy(char *to, const char *from, size_t length, uint64_t seed)
{
	_Alignas(32) XXH64_hash_t words[] = XXH3_INIT_ACC;
	struct state state = { .accumulators = { load((char *)words), load((char *)words + 32) } };
	const char *last = from + length - STRIPE;
	char secret[SECRET], *last_to = to + length - STRIPE;

	for (int at = 0; at < SECRET; at += 32)
		_mm256_storeu_si256((__m256i *)(secret + at),
				    load((const char *)XXH3_kSecret + at) + _mm256_set_epi64x(-seed, seed, -seed, seed));
	for (size_t rounds = (length - 1) / ROUND; rounds; rounds--, from += ROUND, to += ROUND) {
#pragma GCC unroll 16
		for (int i = 0; i < ROUND / STRIPE; i++)
			take_stripe(&state, to + i * STRIPE, from + i * STRIPE, secret + i * SECRET_STEP);
		scramble(&state, secret + SECRET_SCRAMBLE);
	}
	for (const char *key = secret; from < last; from += STRIPE, to += STRIPE, key += SECRET_STEP)
		take_stripe(&state, to, from, key);
	take_stripe(&state, last_to, last, secret + SECRET_LAST);
	_mm256_storeu_si256((__m256i *)words, total(&state, 0));
	_mm256_storeu_si256((__m256i *)words + 1, total(&state, 1));
	return XXH3_mergeAccs(words, (const uint8_t *)secret + SECRET_MERGE, length * XXH_PRIME64_1);
}

static uint64_t seed_of(const struct block_head *head)
{
	return XXH3_64bits(head, offsetof(struct block_head, checksum));
}

void block_seal(struct block_head *head, const void *payload)
{
	head->checksum = XXH3_64bits_withSeed(payload, head->length, seed_of(head));
}

void block_seal_copy(struct block_head *head, void *to, const void *payload)
{
	if (head->length > LONGEST_SHORT && __builtin_cpu_supports("avx2"))
		head->checksum = hash_and_copy(to, payload, head->length, seed_of(head));
	else
		block_seal(head, memcpy(to, payload, head->length));
}

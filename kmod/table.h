/* SPDX-License-Identifier: GPL-2.0-only */
/* Memory for the tables that all CPUs use, and how large those are. */
#ifndef TC_TABLE_H
#define TC_TABLE_H

#include <linux/mm_types.h>

struct tc_table {
	void *start;
	struct page **pages;
	unsigned int count;
};

/* Entries, each a power of two. They are set as the core loads. */
struct tc_sizes {
	unsigned int flights;
	unsigned int streams;
	unsigned int threads;
};

extern struct tc_sizes tc_sizes;

int tc_sizes_init(void);
/* Zeros, or NULL. */
void *tc_table_alloc(struct tc_table *table, size_t bytes);
void tc_table_free(struct tc_table *table);

#endif

// SPDX-License-Identifier: MIT
#include <stdlib.h>
#include <unistd.h>

#include "evidence.h"
#include "points.h"
#include "queue.h"
#include "util.h"

/* A tick's sample tells of the time before it, and a tick may be 10 ms. */
#define NEAR_MS		20
/* Names are repeated, and a quota's period ends, at least once a second. */
#define FAR_MS		1100
/* On a congested node every moment is some slow leg's, and the output must not follow the traffic. */
#define RECORDS_A_SECOND	10000
#define RECORDS_AT_ONCE		(1 << 20)
/* Nor must the work: to look at this many records counts as much as to write one. */
#define LOOKS_A_RECORD		64
#define THREAD_SLOTS		(1 << 16)

struct slow {
	struct tc_record event;
	unsigned int cpu;
};

/* In ticks since the start. */
struct stretch {
	int64_t from, to;
};

static struct slow *slows;
static struct stretch *stretches;	/* of the slows: in order, and apart */
static size_t slow_count, stretch_count;
static uint32_t **taken;		/* by ring and slot: one more than the lap in which it was last copied */
static int64_t ticks_a_ms, credit = RECORDS_AT_ONCE;
static uint64_t start_tsc, credited_ns;
static _Atomic uint64_t cut;

static struct {
	uint64_t *positions;
	struct tc_record *records;
	size_t count;
} chosen;

void evidence_start(void)
{
	uint64_t largest = 0;

	ticks_a_ms = status_number("tsc_khz");
	start_tsc = __builtin_ia32_rdtsc();
	credited_ns = monotonic_ns();
	taken = allocated(calloc(rings_count(), sizeof(*taken)));
	for (unsigned int i = 0; i < rings_count(); i++) {
		taken[i] = allocated(calloc(rings_at(i)->size, sizeof(**taken)));
		if (rings_at(i)->size > largest)
			largest = rings_at(i)->size;
	}
	chosen.positions = allocated(calloc(largest, sizeof(*chosen.positions)));
	chosen.records = allocated(calloc(largest, sizeof(*chosen.records)));
}

uint64_t evidence_cut(void)
{
	return cut;
}

static bool is_event(const struct tc_record *record, unsigned int point)
{
	return record->type == TC_RECORD_EVENT && record->point == point;
}

static int64_t time_of(const struct tc_record *record)
{
	return record->tsc - start_tsc;
}

/* A leg.slow event waits here, since it will say how much of the leg has evidence. */
void evidence_sift(unsigned int cpu, const struct tc_record *records, size_t count)
{
	size_t kept = 0;
	struct tc_record others[TC_SLOW_RECORDS];

	for (const struct tc_record *record = records; record < records + count; record++) {
		if (is_event(record, TC_POINT_LEG_SLOW)) {
			slows = allocated(reallocarray(slows, slow_count + 1, sizeof(*slows)));
			slows[slow_count++] = (struct slow){ *record, cpu };
		} else {
			others[kept++] = *record;
		}
	}
	queue_add(cpu, others, kept);
}

static int by_start(const void *one, const void *other)
{
	int64_t a = ((const struct stretch *)one)->from, b = ((const struct stretch *)other)->from;

	return (a > b) - (a < b);
}

static void find_stretches(void)
{
	stretches = allocated(reallocarray(stretches, slow_count, sizeof(*stretches)));
	for (size_t i = 0; i < slow_count; i++)
		stretches[i] = (struct stretch){ time_of(&slows[i].event) - slows[i].event.c, time_of(&slows[i].event) };
	qsort(stretches, slow_count, sizeof(*stretches), by_start);
	stretch_count = 1;
	for (const struct stretch *next = stretches + 1; next < stretches + slow_count; next++) {
		struct stretch *last = &stretches[stretch_count - 1];

		if (next->from > last->to)
			stretches[stretch_count++] = *next;
		else if (next->to > last->to)
			last->to = next->to;
	}
}

static bool meets_a_stretch(int64_t from, int64_t to)
{
	size_t low = 0, high = stretch_count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (stretches[middle].to < from)
			low = middle + 1;
		else
			high = middle;
	}
	return low < stretch_count && stretches[low].from <= to;
}

/* How far from a slow leg a record still tells of it, in ms; -1 if it never does. */
static int reach_of(const struct tc_record *record)
{
	if (record->type == TC_RECORD_NAME)
		return FAR_MS;
	if (record->type != TC_RECORD_EVENT)
		return -1;
	switch (record->point) {
	case TC_POINT_CGROUP_THROTTLE:
	case TC_POINT_CGROUP_UNTHROTTLE:
	case TC_POINT_CLOCK_RESUME:
		return FAR_MS;
	case TC_POINT_CPU_SAMPLE:
	case TC_POINT_VCPU_OUTSIDE:
	case TC_POINT_VCPU_EXIT:
	case TC_POINT_STOLEN_TIME:
		return NEAR_MS;
	default:
		return 0;
	}
}

static void choose(unsigned int index, uint64_t position)
{
	uint64_t size = rings_at(index)->size;
	uint32_t *lap = &taken[index][position % size];

	if (*lap == (uint32_t)(position / size + 1))
		return;
	*lap = position / size + 1;
	chosen.positions[chosen.count++] = position;
}

static const struct tc_record *record_at(const struct ring *ring, uint64_t position)
{
	return &ring->records[position & (ring->size - 1)];
}

/* Back to where nothing earlier can matter. The ring's oldest eighth is about to be overwritten. */
static uint64_t first_that_matters(const struct ring *ring, uint64_t head)
{
	uint64_t position = head;
	bool has_holder = false;

	while (position && head - position < ring->size - ring->size / 8) {
		const struct tc_record *record = record_at(ring, --position);

		has_holder |= is_event(record, TC_POINT_SCHED_SWITCH) && time_of(record) < stretches->from;
		if (has_holder && reach_of(record) >= 0 && time_of(record) < stretches->from - FAR_MS * ticks_a_ms)
			break;
	}
	return position;
}

/* A CPU's holder, or its idle state, lasts from one such event to the next. Both are needed if a slow leg met it. */
static void choose_states(unsigned int index, uint64_t first, uint64_t head, unsigned int point)
{
	const struct ring *ring = rings_at(index);
	uint64_t before = head;

	for (uint64_t position = first; position < head; position++) {
		if (!is_event(record_at(ring, position), point))
			continue;
		if (before < head && meets_a_stretch(time_of(record_at(ring, before)), time_of(record_at(ring, position)))) {
			choose(index, before);
			choose(index, position);
		}
		before = position;
	}
	if (before < head && meets_a_stretch(time_of(record_at(ring, before)), INT64_MAX))
		choose(index, before);
}

/* A thread that a slow leg waits for is in the state that its last event before the leg left it in. */
static void choose_threads(unsigned int index, uint64_t first, uint64_t head)
{
	static uint64_t seen[THREAD_SLOTS], round;
	const struct ring *ring = rings_at(index);
	size_t next = stretch_count;

	for (uint64_t position = head; position-- > first;) {
		const struct tc_record *record = record_at(ring, position);
		bool wakes = is_event(record, TC_POINT_SCHED_WAKE);
		uint64_t *slot = &seen[(wakes ? record->id : record->b) % THREAD_SLOTS];

		if (!wakes && !is_event(record, TC_POINT_SCHED_SWITCH))
			continue;
		for (; next && time_of(record) < stretches[next - 1].from; next--)
			round++;
		if (next < stretch_count && *slot != round) {
			*slot = round;
			choose(index, position);
		}
	}
}

/* Returns the time from which nothing is missing. */
static int64_t gather_from(unsigned int index)
{
	const struct ring *ring = rings_at(index);
	uint64_t head = __atomic_load_n(&ring->page->head, __ATOMIC_ACQUIRE), first = first_that_matters(ring, head);
	int64_t whole_from = first ? INT64_MAX : INT64_MIN;

	chosen.count = 0;
	for (uint64_t position = first; position < head; position++) {
		const struct tc_record *record = record_at(ring, position);
		int64_t reach = reach_of(record) * ticks_a_ms, time = time_of(record);

		if (reach >= 0 && whole_from == INT64_MAX)
			whole_from = time;
		if (reach >= 0 && meets_a_stretch(time - reach, time + reach))
			choose(index, position);
	}
	choose_states(index, first, head, TC_POINT_SCHED_SWITCH);
	choose_states(index, first, head, TC_POINT_CPU_IDLE);
	choose_threads(index, first, head);
	credit -= chosen.count + (head - first) / LOOKS_A_RECORD;
	for (size_t i = 0; i < chosen.count; i++)
		chosen.records[i] = *record_at(ring, chosen.positions[i]);
	/* If we were held up for so long that the kernel came round, none of it can be trusted. */
	__atomic_thread_fence(__ATOMIC_ACQUIRE);
	if (__atomic_load_n(&ring->page->head, __ATOMIC_RELAXED) - first >= ring->size)
		return INT64_MAX;
	queue_add(ring->cpu, chosen.records, chosen.count);
	return whole_from;
}

static bool has_credit(void)
{
	uint64_t now = monotonic_ns();

	credit += (now - credited_ns) / (NS_PER_S / RECORDS_A_SECOND);
	credited_ns = now;
	if (credit > RECORDS_AT_ONCE)
		credit = RECORDS_AT_ONCE;
	return credit > 0;
}

void evidence_gather(void)
{
	int64_t whole_from;

	if (!slow_count)
		return;
	usleep(NEAR_MS * 1000);
	/* Names the functions on the newest stacks. */
	rings_tend();
	find_stretches();
	whole_from = has_credit() ? INT64_MIN : INT64_MAX;
	for (unsigned int i = 0; i < rings_count() && whole_from != INT64_MAX; i++) {
		int64_t from = gather_from(i);

		if (from > whole_from)
			whole_from = from;
	}
	for (struct slow *slow = slows; slow < slows + slow_count; slow++) {
		int64_t end = time_of(&slow->event);

		if (whole_from > end - (int64_t)slow->event.c) {
			slow->event.c = whole_from < end ? end - whole_from : 0;
			cut++;
		}
		queue_add(slow->cpu, &slow->event, 1);
	}
	slow_count = 0;
}

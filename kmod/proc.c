// SPDX-License-Identifier: GPL-2.0-only
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#include "device.h"
#include "probe.h"
#include "proc.h"
#include "ring.h"
#include "session.h"

struct tc_point_row {
	u8 number;
	const char *name, *group, *kind, *layer, *across;
};

#define TC_NAME_BOUNDARY	"boundary"
#define TC_NAME_DEFAULT		"default"
#define TC_NAME_FINE		"fine"
#define TC_NAME_SCHED		"sched"
#define TC_NAME_STACKS		"stacks"
#define TC_NAME_HARDWARE	"hardware"
#define TC_POINT_ROW(number, symbol, name, group, kind, layer, across, ...) \
	{ number, name, TC_NAME_##group, #kind, #layer, #across },
static const struct tc_point_row tc_point_rows[] = { TC_POINTS(TC_POINT_ROW) };

#define TC_COUNTER_NAME(name) #name,
static const char *const tc_counter_names[] = { TC_COUNTERS(TC_COUNTER_NAME) };

static struct proc_dir_entry *tc_directory;

static u64 tc_sum_pages(size_t offset)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*(u64 *)((void *)per_cpu(tc_rings, cpu).page + offset));
	return sum;
}

static void tc_show_point(struct seq_file *file, const struct tc_point_row *row, const char *prefix)
{
	static const char *const states[] = { "off", "missing", "on" };

	seq_printf(file, "point %3u %s%-22s %-8s %-8s %-10s %-10s %-7s %llu\n", row->number, prefix,
		   row->name, row->group, row->kind, row->layer, row->across,
		   states[tc_point_state(row->number)],
		   tc_sum_pages(offsetof(struct tc_ring_page, hits) + row->number * sizeof(u64)));
}

/* The first word of a line says what it is. Counts stay until the next recording. */
static int tc_status_show(struct seq_file *file, void *unused)
{
	const struct tc_hook *probe;
	unsigned int i;
	int cpu;

	if (mutex_lock_interruptible(&tc_session_lock))
		return -EINTR;
	seq_printf(file, "version %s\nabi %u\ntsc_khz %u\ntsc_trusted %u\nrecording %u\n", TC_VERSION,
		   TC_ABI, tsc_khz, !check_tsc_unstable(), tc_session_running());
	seq_puts(file, "#         name                   group    kind     layer      across     state   hits\n");
	for (i = 0; i < ARRAY_SIZE(tc_point_rows); i++)
		tc_show_point(file, &tc_point_rows[i], "");
	for (probe = tc_probe_hooks; probe->groups; probe++)
		tc_show_point(file, &(struct tc_point_row){ probe->points[0], probe->name, "probe",
							    "packet", "node", "node" }, "probe.");
	for (i = 0; i < TC_COUNTER_COUNT; i++)
		seq_printf(file, "counter %-17s %llu\n", tc_counter_names[i],
			   tc_sum_pages(offsetof(struct tc_ring_page, counters) + i * sizeof(u64)));
	tc_session_show_hooks(file);
	tc_devices_show(file);
	seq_puts(file, "#    cpu size written lost\n");
	for_each_possible_cpu(cpu) {
		const struct tc_ring *ring = per_cpu_ptr(&tc_rings, cpu);

		seq_printf(file, "ring %d %llu %llu %llu\n", cpu, ring->mask + 1,
			   READ_ONCE(ring->page->head), READ_ONCE(ring->page->lost));
	}
	mutex_unlock(&tc_session_lock);
	return 0;
}

static int tc_rings_open(struct inode *inode, struct file *file)
{
	return capable(CAP_SYS_ADMIN) ? tc_session_open() : -EPERM;
}

static int tc_rings_release(struct inode *inode, struct file *file)
{
	tc_session_close();
	return 0;
}

static long tc_rings_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct tc_nic_clock reading;
	struct tc_config *config;
	struct tc_check check;
	struct tc_take take;
	int err;

	if (command == TC_IOC_STOP) {
		tc_session_stop();
		return 0;
	}
	if (command == TC_IOC_TEND) {
		tc_session_tend();
		return 0;
	}
	if (command == TC_IOC_CLOCK) {
		if (copy_from_user(&reading, (void __user *)argument, sizeof(reading)))
			return -EFAULT;
		tc_session_note_clock(&reading);
		return 0;
	}
	if (command == TC_IOC_TAKE)
		return copy_from_user(&take, (void __user *)argument, sizeof(take)) ? -EFAULT :
		       tc_session_take(u64_to_user_ptr(take.rows));
	if (command == TC_IOC_CHECK)
		return copy_from_user(&check, (void __user *)argument, sizeof(check)) ? -EFAULT :
		       tc_hooks_check(&check);
	if (command != TC_IOC_START)
		return -ENOTTY;
	config = memdup_user((void __user *)argument, sizeof(*config));
	if (IS_ERR(config))
		return PTR_ERR(config);
	err = tc_session_start(config);
	kfree(config);
	return err;
}

static const struct proc_ops tc_rings_ops = {
	.proc_open = tc_rings_open,
	.proc_release = tc_rings_release,
	.proc_ioctl = tc_rings_ioctl,
	.proc_mmap = tc_ring_mmap,
	.proc_poll = tc_ring_poll,
	.proc_lseek = noop_llseek,
};

int tc_proc_init(void)
{
	tc_directory = proc_mkdir("timecapsule", NULL);
	if (tc_directory && proc_create("rings", 0600, tc_directory, &tc_rings_ops) &&
	    proc_create_single("status", 0400, tc_directory, tc_status_show))
		return 0;
	proc_remove(tc_directory);
	return -ENOMEM;
}

void tc_proc_uninit(void)
{
	proc_remove(tc_directory);
}

# SPDX-License-Identifier: MIT
"""What the names on a kernel stack say. A stack is a tuple of functions, innermost first.

These are the kernel's mechanisms, and no list of faults. They have kept their names from 4.18 on, or are
given under each.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable

Stack = tuple[str, ...]
SEPARATOR = " < "

_MEMORY = re.compile(
    r"handle_mm_fault|do_swap_page|handle_userfault|(__)?get_user_pages.*|hva_to_pfn.*|async_pf_execute"
    r"|kvm_(mmu|tdp)_page_fault|try_to_free_.*pages|try_to_compact_pages|migration_entry_wait.*"
    r"|(__)?mem_cgroup_handle_over_high|kvm_async_pf_task_wait.*"
)
_STOPPED = re.compile(r"do_signal_stop|ptrace_stop|do_freezer_trap")
_OF_ITS_OWN_ACCORD = re.compile(
    rf"do_nanosleep|{_STOPPED.pattern}|ep_poll|do_epoll_wait|do_select|do_(sys_)?poll.*"
    r"|sk_wait_data|sk_stream_wait_.*|__skb_wait_for_more_packets|inet_csk_accept|unix_stream_(data_wait|read_generic)"
    r"|sigsuspend|.*sys_pause|do_sigtimedwait|.*io_cqring_wait.*|timerfd_read.*|kvm_vcpu_block|kvm_vcpu_halt"
)
_IDLE_LOOP = re.compile(r"vhost_worker|vhost_task_fn|.*_thread(_fn|_wait)?|napi_threaded_poll|xenvif_.*")
_TIMED = re.compile(r"futex_(do_)?wait.*")
_PLUMBING = re.compile(
    r"_*(schedule|switch_to|cond_resched|preempt_schedule|io_schedule|_?raw_|native_|pv_|kvm_wait|queued_"
    r"|delay_|udelay|const_udelay|read_tsc|ktime_get|kvm_clock_|pvclock_|sched_clock|mem(cpy|set|move|cmp)"
    r"|srso_|x86_(return|indirect)_thunk|xen_hypercall|hypercall_page|xen_irq_|check_events|irq_exit"
    r"|xen_force_evtchn_callback|xen_restore_fl"
    r"|tc_|asm_|sysvec_|do_syscall_|entry_SYSCALL|ret_from_fork|unknown$).*"
)
"""On every stack of its kind, or ours."""
_RUNS = {
    "call_timer_fn": "the timer",
    "__hrtimer_run_queues": "the timer",
    "process_one_work": "the work item",
    "process_scheduled_works": "the work item",
    "tasklet_action_common": "the tasklet",
    "handle_softirqs": "the softirq",
    "__do_softirq": "the softirq",
    "__softirqentry_text_start": "the softirq",
}


def split(text: str) -> Stack:
    return tuple(text.split(SEPARATOR)) if text else ()


def waits_for_memory(stack: Stack) -> bool:
    return any(map(_MEMORY.fullmatch, stack))


def is_stopped(stack: Iterable[str]) -> bool:
    """By a signal, a debugger or its cgroup's freezer, which pay no heed to what the thread is doing."""
    return any(map(_STOPPED.fullmatch, stack))


def is_inside_kvm(stack: Stack) -> bool:
    return any(function.startswith(("kvm_", "vcpu_")) for function in stack)


def pages_in_for_a_guest(stack: Stack) -> bool:
    """The host's worker that does so, or a guest's thread that was told to wait for it."""
    return any(function.startswith(("async_pf_execute", "kvm_async_pf_task_wait")) for function in stack)


def telling(stack: Stack) -> Stack:
    return tuple(function for function in stack if not _PLUMBING.fullmatch(function))


def innermost(text: str) -> str:
    """The innermost telling function of a stack that is given as text, or nothing."""
    return next(iter(telling(split(text))), "")


def time_by_function(stacks: Iterable[tuple[Hashable, int]], depth: int | None = None) -> Counter[str]:
    """The time of each telling function that is among the innermost `depth` of these stacks."""
    times: Counter[str] = Counter()
    for text, ns in stacks:
        times.update(dict.fromkeys(telling(split(str(text)))[:depth], ns))
    return times


def sleeps_of_its_own_accord(stack: Stack, woken_by_a_thread: bool) -> bool:
    """For work, a timeout or a signal, as against a lock or a file."""
    inner = telling(stack)[:3]
    if not inner or _IDLE_LOOP.fullmatch(inner[0]) or any(map(_OF_ITS_OWN_ACCORD.fullmatch, inner)):
        return True
    return not woken_by_a_thread and any(map(_TIMED.fullmatch, inner))


def deferred_work(stack: Stack) -> str:
    """Such as "the timer tcp_write_timer", or nothing."""
    for at, function in enumerate(stack[1:]):
        if function in _RUNS and stack[at] not in _RUNS:
            return f"{_RUNS[function]} {stack[at]}"
    return ""

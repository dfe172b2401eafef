# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# For environment.py. It follows survey.sh, whose helpers it uses, and changes nothing either.

survey_versions() {
	value "kernel build" /proc/version
	section system
	sed -n 's/^PRETTY_NAME="\(.*\)"/\1/p' /etc/os-release 2>/dev/null
	section CPU
	sed -n '/^model name/{s/.*: //p;q;}' /proc/cpuinfo
	value microcode /sys/devices/system/cpu/cpu0/microcode/version
	value "NUMA nodes" /sys/devices/system/node/online
}

# survey_qemu PID...: any user's process can look like a QEMU, so only an installed QEMU is run to be asked.
survey_qemu() {
	section QEMU
	for pid; do
		program=$(readlink "/proc/$pid/exe") || continue
		case $program in
		*' (deleted)') echo "not known, as it was replaced after the guest started" ;;
		/usr/*/qemu* | /usr/bin/kvm)
			# shellcheck disable=SC3013
			if [ "$program" -ef "/proc/$pid/exe" ]; then
				"$program" --version | sed -n 's/^QEMU emulator version //p'
			else
				echo "not known, as it runs in a container"
			fi
			;;
		*) echo "not known, as it is not installed under /usr" ;;
		esac
	done | sort -u
}

# survey_libvirt_version URI
survey_libvirt_version() {
	section libvirt
	virsh -r -c "$1" version --daemon 2>/dev/null | sed -n 's/^Running against daemon: //p'
}

# survey_devices DEVICE...: the NICs and taps on the workload's path.
survey_devices() {
	for device; do
		folder=/sys/class/net/$device
		section "queues $device"
		count=0
		for queue in "$folder"/queues/tx-*; do [ ! -e "$queue" ] || count=$((count + 1)); done
		echo $count
		[ -e "$folder/device/driver" ] || continue
		section "driver $device"
		ethtool -i "$device" 2>/dev/null || (cd -P "$folder/device/driver" && echo "driver: ${PWD##*/}")
		section "rings $device"
		ethtool -g "$device" 2>/dev/null
		value "speed (Mb/s) $device" "$folder/speed"
		value "NUMA node $device" "$folder/device/numa_node"
		value "virtio features $device" "$folder/device/features"
	done
	return 0
}

# survey_environment DEVICE...: the settings that move latency, for the report.
survey_environment() {
	value "kernel command line" /proc/cmdline
	value "clock source" /sys/devices/system/clocksource/clocksource0/current_clocksource
	value "online CPUs" /sys/devices/system/cpu/online
	value SMT /sys/devices/system/cpu/smt/control
	value "isolated CPUs" /sys/devices/system/cpu/isolated
	value "idle driver" /sys/devices/system/cpu/cpuidle/current_driver
	value "idle governor" /sys/devices/system/cpu/cpuidle/current_governor_ro
	value "frequency governor" /sys/devices/system/cpu/cpu0/cpufreq/scaling_governor
	value "halt polling (ns)" /sys/module/kvm/parameters/halt_poll_ns
	value "guest halt polling (ns)" /sys/module/haltpoll/parameters/guest_halt_poll_ns
	for name in preempt base_slice_ns latency_ns min_granularity_ns wakeup_granularity_ns; do
		value "scheduler $name" "/sys/kernel/debug/sched/$name"
	done
	# Not by `read`, which takes a byte at a time, and so gets only a number's first digit.
	section sysctl
	(cd /proc/sys && grep -s '' kernel/sched_* net/core/busy_* net/core/netdev_budget net/ipv4/tcp_congestion_control)
	for device in "$@"; do
		value "MTU $device" "/sys/class/net/$device/mtu"
		value "queue length $device" "/sys/class/net/$device/tx_queue_len"
		if have ethtool; then
			section "offloads $device"
			ethtool -k "$device" 2>/dev/null
			section "coalescing $device"
			ethtool -c "$device" 2>/dev/null
		fi
	done
	section qdiscs
	tc qdisc show 2>/dev/null
	if have xl && [ -d /sys/module/xen_netback ]; then
		section "Xen"
		xl info 2>/dev/null | grep -E '^xen_(version|scheduler|commandline)'
		section "Xen scheduler"
		xl sched-credit 2>/dev/null
		xl sched-credit2 2>/dev/null
		section "Xen pinning"
		xl vcpu-list 2>/dev/null
	fi
	return 0
}

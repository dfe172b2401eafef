# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# Describes a node, and changes nothing. Built-ins are preferred, since a slow node is slow to fork,
# and no program is started once for each guest or tap, since a host may have hundreds.

section() {
	printf '\n\036%s\n' "$*"
}

have() {
	command -v "$1" >/dev/null 2>&1
}

# value TITLE FILE: the file's first line, if there is such a file.
value() {
	[ -r "$2" ] || return 0
	line=
	read -r line <"$2" 2>/dev/null
	section "$1"
	printf '%s\n' "$line"
}

survey_kernel() {
	read -r release </proc/sys/kernel/osrelease
	value release /proc/sys/kernel/osrelease
	value build /proc/sys/kernel/version
	value hostname /proc/sys/kernel/hostname
	value boot /proc/sys/kernel/random/boot_id
	value hypervisor /sys/hypervisor/type
	value xen-capabilities /proc/xen/capabilities
	value xen-guest-type /sys/hypervisor/guest_type
	value lockdown /sys/kernel/security/lockdown
	section machine
	uname -m
	section modules
	for path in /sys/module/timecapsule* /sys/module/kvm /sys/module/vhost_net /sys/module/xen_netback; do
		[ ! -e "$path" ] || echo "${path##*/}"
	done
	section headers
	[ ! -e "/lib/modules/$release/build/Makefile" ] || echo "/lib/modules/$release/build"
	# Debian's and Ubuntu's headers name the release of gcc that they need.
	compiler=$(grep -shoP '^CC\s*:?=.*\Kgcc-\d+' "/lib/modules/$release/build/.kernelvariables" "/lib/modules/$release/build/Makefile")
	section compiler
	echo "${compiler:=gcc}"
	section installed
	grep -so '^[^:]*/timecapsule[^:]*' "/lib/modules/$release/modules.dep"
	section tools
	for tool in "$@" $compiler; do
		if have "$tool"; then echo "$tool"; fi
	done
}

survey_network() {
	section links
	ip -d -j address
	section routes
	ip -j route
	section routes6
	ip -6 -j route 2>/dev/null
	section drivers
	for path in /sys/class/net/*/device/driver; do
		name=${path#/sys/class/net/}
		if cd -P "$path" 2>/dev/null; then echo "${name%%/*} ${PWD##*/}"; fi
	done
	cd /
}

survey_libvirt() {
	for uri in qemu:///system xen:///system; do
		case $uri in
		qemu*) [ -d /run/libvirt/qemu ] || continue ;;
		xen*) [ -d /run/libvirt/libxl ] || continue ;;
		esac
		commands=
		for uuid in $(virsh -r -c "$uri" list --uuid 2>/dev/null); do commands="$commands dumpxml $uuid;"; done
		section "libvirt $uri"
		[ -z "$commands" ] || virsh -r -c "$uri" "$commands"
	done
}

survey_xl() {
	section xl-list
	xl list 2>/dev/null
	section xl-pools
	xl cpupool-list 2>/dev/null
	section xenstore-vifs
	xenstore-ls -f /local/domain/0/backend/vif 2>/dev/null
}

# Any process that holds a tap or macvtap may be a guest's QEMU, whoever started it.
survey_processes() {
	section descriptors
	held=$(find /proc/[0-9]*/fd \( -lname /dev/net/tun -o -lname '/dev/tap[0-9]*' \) -printf '%p:%l\n' 2>/dev/null)
	printf '%s\n' "$held"
	[ -n "$held" ] || return 0
	infos='' arguments='' threads='' namespaces='' last=''
	for path in $held; do
		process=${path%%/fd/*} number=${path##*/fd/}
		infos="$infos $process/fdinfo/${number%%:*}"
		[ "$process" != "$last" ] || continue
		last=$process
		arguments="$arguments $process/cmdline" threads="$threads $process/task/*/status" namespaces="$namespaces $process/ns/net"
	done
	# Before Linux 6.4 a vhost worker is a kernel thread, named after its owner.
	# shellcheck disable=SC2013
	for path in $(grep -lsx 'vhost-[0-9]*' /proc/[0-9]*/comm); do threads="$threads ${path%/comm}/status"; done
	# shellcheck disable=SC2086
	{
		grep -sH '^iff:' $infos
		section arguments
		grep -sHaz '' $arguments | tr '\0\n' '\n '
		section threads
		grep -sHE -m 2 '^(Name|Cpus_allowed_list):' $threads
		section namespaces
		find /proc/self/ns/net $namespaces -maxdepth 0 -printf '%p:%l\n' 2>/dev/null
	}
}

# survey_work_dir FOLDER...: the first in which a program can be put and run.
survey_work_dir() {
	section work-dir
	for folder; do
		if [ ! -d "$folder" ] || [ ! -w "$folder" ]; then continue; fi
		options=
		# Of several mounts in one place, the last counts.
		for options in $(findmnt -rno OPTIONS -T "$folder"); do :; done
		case ,$options, in *,noexec,*) continue ;; esac
		echo "$folder"
		return
	done
}

survey_guests() {
	if have virsh; then survey_libvirt; fi
	if have xl && [ -d /sys/module/xen_netback ]; then survey_xl; fi
	# Not /sys/module, where a built-in driver shows only if it has parameters. Ubuntu builds tun in.
	if [ -d /sys/class/misc/tun ] || [ -d /sys/class/macvtap ]; then survey_processes; fi
	return 0
}

# For health.py.
survey_health() {
	section user
	id -u
	section config
	{ cat "/boot/config-$release" || gzip -dc /proc/config.gz || cat "/lib/modules/$release/build/.config"; } 2>/dev/null |
		grep -E '^CONFIG_(MODULES|MODULE_UNLOAD|TRACEPOINTS|DYNAMIC_FTRACE|KPROBES|DEBUG_INFO_BTF)='
	section cpu-flags
	sed -n '/^flags/{s/.*: //p;q;}' /proc/cpuinfo
	value clocksources /sys/devices/system/clocksource/clocksource0/available_clocksource
	value modules-disabled /proc/sys/kernel/modules_disabled
	value signatures-enforced /sys/module/module/parameters/sig_enforce
	value ftrace /proc/sys/kernel/ftrace_enabled
	section secure-boot
	od -An -j4 -tu1 /sys/firmware/efi/efivars/SecureBoot-* 2>/dev/null
	# Even under lockdown these files can be read, so try one.
	section debugfs
	set -- /sys/kernel/debug/kvm/*/vcpu0/tsc-offset
	if [ -e "$1" ]; then { read -r line <"$1" && echo yes; } 2>/dev/null; elif [ -d /sys/kernel/debug/kvm ]; then echo yes; fi
	section sriov
	grep -sv '^0$' /sys/class/net/*/device/sriov_numvfs /dev/null | cut -d/ -f5
	section vdpa
	ls /sys/bus/vdpa/devices 2>/dev/null
	section tc-offload
	for path in /sys/class/net/*/device; do
		path=${path%/device}
		[ ! -e "$path/device/nodename" ] || continue # a Xen vif
		case $(tc filter show dev "${path##*/}" ingress 2>/dev/null) in *[[:space:]]in_hw*) echo "${path##*/}" ;; esac
	done
	for path in /sys/class/net/*/device/driver; do
		name=${path#/sys/class/net/}
		if ! have ethtool || ! cd -P "$path" 2>/dev/null; then continue; fi
		case ${PWD##*/} in virtio_net | vif) continue ;; esac
		section "stamps ${name%%/*}"
		ethtool -T "${name%%/*}" 2>/dev/null
	done
	section recording
	grep -s '^recording 1' /proc/timecapsule/status
	section run
	if cd -P /run/timecapsule.run 2>/dev/null && [ -e jobs.sh ]; then echo "$PWD"; fi
	cd /
}

#!/bin/sh
# SPDX-License-Identifier: MIT
# shellcheck disable=SC2154
#
# Process 1 of every node. On Debian 13 it becomes systemd half way, whose lab.service runs the rest.
# Each program started costs tens of milliseconds here, so they are few.
set -eu
# shellcheck source=lab/node/common.sh
. /etc/lab/common
# shellcheck source=lab/node/systemd.sh
[ "$lab_suite" = bookworm ] || . /etc/lab/systemd
locate "$lab_node"

mount_all() {
	busybox mkdir -p /dev/pts /dev/shm /run/sshd /run/lab
	ln -s /proc/self/fd /dev/fd
	ln -s fd/0 /dev/stdin
	ln -s fd/1 /dev/stdout
	ln -s fd/2 /dev/stderr
	cat >/etc/fstab <<-END
		sys /sys sysfs defaults
		pts /dev/pts devpts gid=5,mode=620
		shm /dev/shm tmpfs defaults
		debug /sys/kernel/debug debugfs defaults
		trace /sys/kernel/tracing tracefs defaults
		cgroup /sys/fs/cgroup cgroup2 defaults
	END
	busybox mount -a
}

# Names each NIC after its address, since drivers find them in any order.
name_nics() {
	management=$(mac 9)
	for device in /sys/class/net/eth*; do
		read -r address <"$device/address"
		[ "$address" != "$management" ] || echo "link set ${device##*/} name mgmt0"
	done
}

traced_addresses() {
	echo "address add 10.0.0.$number/24 dev $1"
	echo "address add fd00::$number/64 dev $1 nodad"
	echo "link set $1 up"
}

guest_network() {
	if [ "$lab_hypervisor" = xen ]; then modprobe xen-netfront; else modprobe virtio_net; fi
	[ "$lab_suite" = bookworm ] && last=eth1 || last=eth2
	until [ -e "/sys/class/net/$last/address" ]; do sleep 0.05; done
	ip -batch - <<-END
		$(name_nics)
		link set lo up
		$(traced_addresses eth0)
		address add 192.168.76.1$slot/24 dev mgmt0
		link set mgmt0 up
	END
}

host_network() {
	[ "$lab_nic" = virtio ] || modprobe "$lab_nic"
	modprobe -a virtio_net virtio_console bridge
	ip -batch - <<-END
		$(name_nics)
		link set lo up
		link add br0 address $(mac 0) type bridge mcast_snooping 0
		link set eth0 master br0 up
		$(traced_addresses br0)
		link add mgmt address $(mac 9) type bridge mcast_snooping 0
		link set mgmt0 master mgmt up
		address add 192.168.76.10/24 dev mgmt
		link set mgmt up
	END
}

start_sshd() {
	chmod 600 /etc/lab/server
	sed -i '1s|/bin/bash|/bin/sh|' /etc/passwd
	cat >/etc/ssh/sshd_config <<-END
		HostKey /etc/lab/server
		AuthorizedKeysFile /etc/lab/client.pub
		AuthenticationMethods publickey
		StrictModes no
		MaxSessions 100
		MaxStartups 100
		PrintLastLog no
		PrintMotd no
		Subsystem sftp internal-sftp
	END
	/usr/sbin/sshd -r
	until [ -s /run/sshd.pid ]; do sleep 0.05; done
}

# Guests' consoles leave the host through virtio ports, so that they outlive a crash of it.
link_consoles() {
	for port in /sys/class/virtio-ports/*; do
		until read -r name <"$port/name"; do sleep 0.05; done 2>/dev/null
		console=/run/lab/guest-$name.log # the name that xenconsoled would choose
		if [ "$lab_suite:$lab_hypervisor" = trixie:kvm ]; then
			# virtlogd writes only to plain files.
			tail -F "/var/log/libvirt/$name.console" >"/dev/${port##*/}" 2>/dev/null &
		elif [ "$lab_libvirt:$lab_hypervisor" = 1:kvm ]; then
			# libvirt opens the file twice, which a port does not allow.
			mkfifo "$console"
			cat <>"$console" >"/dev/${port##*/}" &
		else
			ln -s "/dev/${port##*/}" "$console"
		fi
	done
}

start_xen() {
	modprobe -a xenfs xen-evtchn xen-gntdev xen-gntalloc xen-privcmd xen-netback xen-blkback
	mount -t xenfs xenfs /proc/xen
	mkdir -p /run/xen /run/xenstored /var/lib/xen /var/lib/xenstored /var/log/xen /run/lock
	xenstored --pid-file /run/xenstored.pid
	xen-init-dom0
	xenconsoled --log=guest --log-dir=/run/lab
	echo 'autoballoon="off"' >/etc/xen/xl.conf
}

start_libvirt() {
	mkdir -p /etc/libvirt /var/log/libvirt
	cat >/etc/libvirt/qemu.conf <<-END
		user = "root"
		group = "root"
		security_driver = "none"
		stdio_handler = "file"
		namespaces = []
		cgroup_controllers = []
	END
	echo 'autoballoon = 0' >/etc/libvirt/libxl.conf
	printf 'auth_unix_ro = "none"\nauth_unix_rw = "none"\n' >/etc/libvirt/libvirtd.conf
	[ "$lab_hypervisor" = kvm ] || echo 'uri_default = "xen:///system"' >/etc/libvirt/libvirt.conf
	rm /usr/bin/qemu-system-i386 # libvirtd takes many seconds to look at each emulator
	libvirtd --daemon
}

prepare_node() {
	mount_all
	# Newer kernels set a timer at every switch of tasks, which makes a nested guest three times slower.
	features=/sys/kernel/debug/sched/features
	if [ "$slot" != 0 ] && grep -qsw HRTICK $features; then echo NO_HRTICK >$features; fi
	echo "$lab_node" >/proc/sys/kernel/hostname
	echo "127.0.0.1 localhost $lab_node" >/etc/hosts
	if [ "$slot" = 0 ]; then host_network; else guest_network; fi
	ln -s /etc/lab/fault /usr/local/sbin/lab-fault
	# libvirt's Xen driver starts only if the CPU has all of some model's features, and the emulator's lacks VME.
	[ "$lab_hypervisor:${lab_libvirt-}" != xen:1 ] || sed -i /vme/d /usr/share/libvirt/cpu_map/x86_486.xml
	export -p | grep '^export lab_' >/etc/lab/settings
}

start_guest() {
	ln -s /etc/lab/guest /usr/local/sbin/lab-guest
	link_consoles
	[ "$lab_hypervisor" = xen ] || modprobe -a kvm-amd vhost_net tun
	if [ "$lab_suite" = bookworm ]; then
		[ "$lab_hypervisor" = kvm ] || start_xen
		[ "$lab_libvirt" = 0 ] || start_libvirt
	else
		[ "$lab_hypervisor" = kvm ] || echo 'uri_default = "xen:///system"' >>/etc/libvirt/libvirt.conf
		virsh -q net-start default
	fi
	lab-guest start "guest-${lab_node#host-}"
	echo "lab: $lab_node has started its guest"
}

if [ $$ = 1 ]; then
	prepare_node
	if [ "$lab_suite" = bookworm ]; then start_sshd; else start_systemd; fi
elif [ "$slot" != 0 ]; then
	take_lease
fi
echo "lab: $lab_node is up"
[ "$slot" != 0 ] || start_guest

# Waiting for one child also reaps the orphans.
while [ $$ = 1 ]; do sleep 1d || :; done

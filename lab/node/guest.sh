#!/bin/sh
# SPDX-License-Identifier: MIT
# shellcheck disable=SC2154
#
# Usage, on a host: lab-guest start|stop|pause|resume|save|restore GUEST
set -eu
# shellcheck source=lab/node/common.sh
. /etc/lab/common
# shellcheck source=/dev/null
. /etc/lab/settings

action=$1
name=$2
locate "$name"
tap=tap-${name#guest-}
management_tap=mgmt-${name#guest-}
state=/run/lab/$name
console=/run/lab/guest-$name.log
kernel=/boot/vmlinux-$(uname -r)
[ "$lab_suite" = bookworm ] || console=/var/log/libvirt/$name.console
initramfs=/boot/lab-initramfs

arguments="$lab_args lab_node=$name lab_suite=$lab_suite lab_hypervisor=$lab_hypervisor"
if [ "$lab_hypervisor" = xen ]; then
	arguments="console=hvc0 xen_netfront.max_queues=$lab_queues $arguments"
	disks=xvda
else
	arguments="console=ttyS0 $arguments"
	disks=vda
fi
# A kernel that the root does not have is on a disk of its own.
kernel_disk=
if [ -b /dev/vdd ]; then
	kernel_disk=${disks%a}b
	disks=$kernel_disk,$disks
fi
arguments="lab_disks=$disks $arguments"

# The emulator reports a guest's last page fault at its next exit, and the KVM of newer kernels ends the guest
# if that is its first use of a device's page. With this, the driver first rings a NIC as it probes it,
# when no such fault can come between.
early_doorbell='virtio-net-pci.mq=on'

not_running() {
	echo "$name: not running" >&2
	exit 1
}

monitor() {
	printf '{"execute":"qmp_capabilities"}\n%s\n' "$1" | socat -t 1 - "UNIX:$state.qmp"
}

run_qemu() {
	multiqueue=
	[ "$lab_queues" = 1 ] || multiqueue=,queues=$lab_queues
	printf '%s\0' qemu-system-x86_64 -name "$name,debug-threads=on" -accel kvm -cpu host -m "$lab_memory" -smp "$lab_vcpus" \
		-nodefaults -display none -global $early_doorbell -pidfile "$state.pid" \
		-qmp "unix:$state.qmp,server=on,wait=off" -serial "file:$console" \
		-kernel "$kernel" -initrd $initramfs -append "$arguments" \
		-drive file=/dev/vdb,format=raw,if=virtio,readonly=on \
		${kernel_disk:+-drive file=/dev/vdd,format=raw,if=virtio,readonly=on} \
		-netdev "tap,id=traced,ifname=$tap,script=no,downscript=no,vhost=$lab_vhost$multiqueue" \
		-device "virtio-net-pci,netdev=traced,mac=$(mac 0),romfile=${multiqueue:+,vectors=$((2 * lab_queues + 2))}" \
		-netdev "tap,id=management,ifname=$management_tap,script=no,downscript=no,vhost=off" \
		-device "virtio-net-pci,netdev=management,mac=$(mac 9),romfile=" "$@" |
		/etc/lab/watch qemu "$name"
	printf 'link set %s master %s up\n' "$tap" br0 "$management_tap" mgmt | ip -batch -
}

with_qemu() {
	case $1 in
	start) run_qemu ;;
	stop)
		# A guest that is gone may have left its QEMU paused, or not at all.
		{ read -r pid <"$state.pid" && kill "$pid"; } 2>/dev/null || [ -e "$state.stderr" ] || not_running
		while [ -e "/proc/${pid:-none}" ]; do sleep 0.1; done
		rm -f "$state.pid" "$state.stderr"
		;;
	pause) monitor '{"execute":"stop"}' >/dev/null ;;
	resume) monitor '{"execute":"cont"}' >/dev/null ;;
	save)
		with_qemu pause
		monitor '{"execute":"migrate","arguments":{"uri":"exec:cat >'"$state.saved"'"}}' >/dev/null
		until monitor '{"execute":"query-status"}' | grep -q postmigrate; do sleep 0.2; done
		with_qemu stop
		;;
	restore)
		run_qemu -incoming "exec:cat $state.saved"
		until monitor '{"execute":"query-status"}' | grep -q '"paused"'; do sleep 0.2; done
		with_qemu resume
		rm "$state.saved"
		;;
	esac
}

with_xl() {
	case $1 in
	start)
		cat >"$state.cfg" <<-END
			name = "$name"
			type = "pv"
			tsc_mode = "$lab_tsc"
			memory = $lab_memory
			vcpus = $lab_vcpus
			kernel = "$kernel"
			ramdisk = "$initramfs"
			cmdline = "$arguments"
			disk = ["/dev/vdb,raw,xvda,ro"${kernel_disk:+, '/dev/vdd,raw,xvdb,ro'}]
			vif = ["mac=$(mac 0),bridge=br0", "mac=$(mac 9),bridge=mgmt"]
			on_reboot = "preserve"
			on_crash = "preserve"
			on_poweroff = "preserve"
		END
		xl create -q "$state.cfg"
		;;
	stop) xl destroy "$name" ;;
	pause) xl pause "$name" ;;
	resume) xl unpause "$name" ;;
	save) xl save "$name" "$state.saved" ;;
	restore) xl restore "$state.saved" && rm "$state.saved" ;;
	esac
}

# The host's disk $1, as the guest's $2.
disk_xml() {
	echo "<disk type='block'><source dev='/dev/$1'/><driver $disk_driver/><target dev='$2' bus='$bus'/><readonly/></disk>"
}

domain_xml() {
	if [ "$lab_hypervisor" = xen ]; then
		os="<type>linux</type>"
		machine=
		disk_driver="name='phy'" bus=xen
		serial="<console type='pty'/>"
		traced=
		management=
	else
		os="<type arch='x86_64' machine='pc'>hvm</type>"
		machine="<features><acpi/></features><cpu mode='host-passthrough'/>"
		machine="$machine<q:commandline><q:arg value='-global'/><q:arg value='$early_doorbell'/></q:commandline>"
		disk_driver="name='qemu' type='raw'" bus=virtio
		serial="<serial type='file'><source path='$console'/></serial>"
		serial="$serial<controller type='usb' model='none'/><memballoon model='none'/>"
		driver=vhost
		[ "$lab_vhost" = on ] || driver=qemu
		virtio="<model type='virtio'/><rom enabled='no'/>"
		traced="$virtio<target dev='$tap'/><driver name='$driver' queues='$lab_queues'/>"
		management="$virtio<target dev='$management_tap'/><driver name='qemu'/>"
	fi
	nat=
	[ "$lab_suite" = bookworm ] ||
		nat="<interface type='network'><mac address='$(mac 8)'/><source network='default'/>${virtio-}</interface>"
	cat <<-END
		<domain type='$lab_hypervisor' xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'>
		  <name>$name</name><memory unit='MiB'>$lab_memory</memory><vcpu>$lab_vcpus</vcpu>
		  <os>$os<kernel>$kernel</kernel><initrd>$initramfs</initrd><cmdline>$arguments</cmdline></os>
		  $machine<on_reboot>destroy</on_reboot>
		  <devices>
		    $(disk_xml vdb "${disks#*,}")${kernel_disk:+$(disk_xml vdd "$kernel_disk")}
		    <interface type='bridge'><mac address='$(mac 0)'/><source bridge='br0'/>$traced</interface>
		    <interface type='bridge'><mac address='$(mac 9)'/><source bridge='mgmt'/>$management</interface>
		    $nat$serial
		  </devices>
		</domain>
	END
}

with_libvirt() {
	case $1 in
	start) domain_xml >"$state.xml" && virsh -q "define $state.xml; start $name" ;;
	stop) virsh -q "destroy $name; undefine $name" ;;
	pause) virsh -q suspend "$name" ;;
	resume) virsh -q resume "$name" ;;
	save) virsh -q save "$name" "$state.saved" ;;
	restore) virsh -q restore "$state.saved" && rm "$state.saved" ;;
	esac
}

case $action in
start | stop | pause | resume | save | restore) ;;
*) echo "$action: choose start, stop, pause, resume, save or restore" >&2 && exit 2 ;;
esac
case $lab_libvirt:$lab_hypervisor in
1:*) manager=libvirt ;;
*:xen) manager=xl ;;
*) manager=qemu ;;
esac
# An end that was asked for is no fault.
if [ "$action" = stop ] || [ "$action" = save ] && [ -e "$state.watch" ]; then
	read -r watcher <"$state.watch"
	kill -KILL "$watcher"
	rm "$state.watch"
fi
"with_$manager" "$action"
case $manager:$action in
qemu:*) ;; # the watcher is QEMU's parent
*:start | *:restore) /etc/lab/watch $manager "$name" ;;
esac

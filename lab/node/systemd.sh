# SPDX-License-Identifier: MIT
# shellcheck shell=dash disable=SC2154
#
# Sourced by boot.sh on Debian 13. Sets a node up as its administrator might have, and hands it to systemd.
# Packages keep their own defaults. The lab itself still logs in as root, with another key than the user's.

add_user() {
	# guest-b is like a cloud image: its user has another name, and root's key only says so.
	user='admin'
	if [ "$lab_node" = guest-b ]; then
		user=debian
		mkdir -p /root/.ssh
		cat >/root/.ssh/authorized_keys <<-END
			command="echo 'Please login as the user \"debian\" rather than the user \"root\".'; exit 142" $(cat /etc/lab/user.pub)
		END
	fi
	echo "$user:*:1000:1000::/home/$user:/bin/bash" >>/etc/passwd
	echo "$user:*:20000::::::" >>/etc/shadow
	echo "$user:x:1000:" >>/etc/group
	mkdir -p "/home/$user/.ssh" /root/.ssh
	cp /etc/lab/user.pub "/home/$user/.ssh/authorized_keys"
	chown -R 1000:1000 "/home/$user"
	echo "$user ALL=(ALL) NOPASSWD: ALL" >/etc/sudoers.d/lab
	cat /etc/lab/client.pub >>/root/.ssh/authorized_keys
}

# The lab knows the first key. The user is offered the second, which no other node has.
configure_sshd() {
	chmod 600 /etc/lab/server
	ssh-keygen -q -t ecdsa -N '' -f /etc/ssh/ssh_host_ecdsa_key
	printf 'HostKey %s\n' /etc/lab/server /etc/ssh/ssh_host_ecdsa_key >/etc/ssh/sshd_config.d/lab.conf
}

configure_firewall() {
	cat >/etc/nftables.conf <<-END
		table inet filter {
			set open {
				type inet_service; flags interval; elements = { 11110, 11111, 11112-11119 }
			}
			chain input {
				type filter hook input priority filter; policy drop;
				iifname { lo, virbr0 } accept
				ct state established,related accept
				meta l4proto { icmp, ipv6-icmp } accept
				tcp dport ssh accept
				th dport @open accept
			}
		}
	END
}

configure_services() {
	units=/etc/systemd/system
	# Timers would all fire when a snapshot's clock is set, and a login prompt would garble the console.
	masked="timers.target getty.target netperf.service"
	if [ "$slot" != 0 ]; then
		for unit in "$units"/*.wants/virt* "$units"/*.wants/libvirt* "$units"/*.wants/xen*; do masked="$masked ${unit##*/}"; done
		masked="$masked apparmor.service"
	fi
	for unit in $masked; do ln -sf /dev/null "$units/$unit"; done
	cat >$units/lab.service <<-END
		[Unit]
		After=ssh.service nftables.service systemd-user-sessions.service libvirtd.service xen.service
		[Service]
		Type=oneshot
		RemainAfterExit=yes
		ExecStart=sh -c '. /etc/lab/settings; /etc/lab/boot || echo "lab: $lab_node could not start"'
		StandardOutput=file:/dev/console
	END
	ln -s ../lab.service $units/multi-user.target.wants/
	ln -s /usr/lib/systemd/system/nftables.service $units/multi-user.target.wants/
	echo 'tmpfs /var/tmp tmpfs noexec,nosuid,nodev,mode=1777' >/etc/fstab
	echo 'XENCONSOLED_ARGS="--log=guest --log-dir=/run/lab"' >>/etc/default/xen
	printf 'd /run/lab\n' >/etc/tmpfiles.d/lab.conf
}

start_systemd() {
	add_user
	configure_sshd
	configure_firewall
	configure_services
	# Not on guest-a, since an address that both ends have is no candidate anyway.
	[ "$lab_node" = guest-a ] || { modprobe bridge && ip -batch -; } <<-END
		link add docker0 type bridge
		address add 172.17.0.1/16 dev docker0
		link set docker0 up
	END
	echo "$lab_node" >/etc/hostname
	exec /sbin/init
}

# A guest's third NIC is on libvirt's NAT network.
take_lease() {
	for device in /sys/class/net/eth*; do
		read -r address <"$device/address"
		[ "$address" != "$(mac 8)" ] || nat=${device##*/}
	done
	ip link set "$nat" up
	# shellcheck disable=SC2016
	printf '#!/bin/sh\n%s\n' '[ $1 != bound ] || { ip address add $ip/$mask dev $interface; ip route add default via $router; }' >/etc/lab/lease
	chmod +x /etc/lab/lease
	busybox udhcpc -q -f -t 60 -n -i "$nat" -s /etc/lab/lease
}

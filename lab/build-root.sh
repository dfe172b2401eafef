#!/bin/sh
# SPDX-License-Identifier: MIT
#
# Usage: build-root.sh bookworm|trixie DIR
#
# Builds the lab's root from Debian's packages. Leaves in DIR:
#   root.img   the file system of every node (EROFS, uncompressed)
#   tree/      what is needed outside the nodes: kernels, headers, Xen, busybox, early modules
# The cache is keyed by this file's text, so whatever changes often belongs in node/ instead.
set -eu

both="
	linux-image-amd64 linux-headers-amd64
	busybox-static kmod procps mount util-linux sudo openssh-server openssl xz-utils zstd python3
	gcc libc6-dev make dkms
	iproute2 iputils-ping ethtool nftables iptables conntrack tcpdump socat netbase sockperf netperf strace
	qemu-system-x86 qemu-system-xen libvirt-clients libvirt-daemon-driver-qemu libvirt-daemon-driver-xen dnsmasq-base
"
bookworm="
	linux-image-6.12-amd64 linux-headers-6.12-amd64 openvswitch-switch bpftrace trace-cmd
	xen-hypervisor-4.17-amd64 xen-utils-4.17 libvirt-daemon
	nginx curl wrk redis-server redis-tools
"
trixie="
	systemd-sysv udev dbus libpam-systemd libnss-systemd libnss-myhostname apparmor
	xen-hypervisor-4.20-amd64 xen-utils-4.20 libvirt-daemon-system libvirt-daemon-config-network
"
early_modules="virtio_pci virtio_blk xen-blkfront crc32c_generic erofs overlay"

# Runs as mmdebstrap's last hook, with the rights to read the whole root.
finish() {
	root=$1
	tree=$root/export/tree
	mkdir -p "$tree/boot" "$tree/usr/src" "$tree/usr/lib"
	grep -q ^libvirt-qemu: "$root/etc/passwd" || chroot "$root" useradd --system --user-group libvirt-qemu
	chroot "$root" apt-get clean
	rm -rf "$root"/etc/ssh/ssh_host_* "$root"/var/lib/apt/lists/* "$root/etc/resolv.conf"

	for modules in "$root"/usr/lib/modules/*; do
		release=${modules##*/}
		# Decompressing is slow under emulation.
		find "$modules" -name '*.ko.xz' -exec xz -d {} +
		chroot "$root" depmod "$release"
		mkdir -p "$tree/early/$release"
		# shellcheck disable=SC2086
		chroot "$root" modprobe --set-version "$release" --show-depends --all $early_modules |
			awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", ++n, $2 }' |
			while read -r order path; do
				cp "$root$path" "$tree/early/$release/$order-${path##*/}"
			done
		chroot "$root" python3 - "/boot/vmlinuz-$release" >"$root/boot/vmlinux-$release" <<-'END'
			import struct, subprocess, sys
			image = open(sys.argv[1], "rb").read()
			offset, length = struct.unpack_from("<II", image, 0x248)
			payload = image[(image[0x1F1] + 1) * 512 + offset :][: length - 4]
			subprocess.run(["xz" if payload[1:5] == b"7zXZ" else "zstd", "-dc"], input=payload, check=True)
		END
	done
	gzip -dc "$root"/boot/xen-*-amd64.gz >"$tree/boot/xen"
	cp "$root"/boot/vmlinu[xz]-* "$root"/boot/config-* "$root/bin/busybox" "$tree/boot"
	cp -a "$root"/usr/src/linux-* "$tree/usr/src"
	cp -a "$root"/usr/lib/linux-kbuild-* "$tree/usr/lib"
	ln -s usr/lib "$tree/lib"
	mkfs.erofs --quiet -x-1 -Enoinline_data --exclude-path=export '--exclude-regex=^(proc|sys|dev)/' \
		"$root/export/root.img" "$root"
}

if [ "$1" = --finish ]; then
	finish "$2"
	exit
fi

suite=$1 out=$2
if [ "$suite" = trixie ]; then packages="$both $trixie"; else packages="$both $bookworm"; fi
set --
for unused in doc man locale info; do
	set -- "$@" "--dpkgopt=path-exclude=/usr/share/$unused/*"
done
for unused in sound drivers/gpu drivers/media drivers/net/wireless drivers/infiniband drivers/staging; do
	set -- "$@" "--dpkgopt=path-exclude=*/lib/modules/*/kernel/$unused/*"
done

# The hooks may run under another user id, which cannot read this file where it is.
# shellcheck disable=SC2016
INITRD=No mmdebstrap --variant=apt --format=null --architectures=amd64 --components=main,non-free \
	--include="$(echo "$packages" | xargs)" --dpkgopt=force-unsafe-io --aptopt='Acquire::Retries "3"' "$@" \
	--customize-hook="upload '$0' /tmp/build-root.sh" \
	--customize-hook='sh "$1/tmp/build-root.sh" --finish "$1"' \
	--customize-hook="sync-out /export '$out'" \
	"$suite"

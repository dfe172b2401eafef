#!/busybox sh
# SPDX-License-Identifier: MIT
# shellcheck shell=dash
#
# /init of every node: puts a layer of RAM over the shared read-only root, and goes on in boot.sh.
# The kernel hands the lab_* words of its command line to us as environment variables.
# A failure here ends process 1, so the kernel panics and the lab reports it.
set -eu

/busybox mkdir -p /bin /dev /proc /lower /ram /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
PATH=/bin
mount -t devtmpfs dev /dev
for module in /early/"$(uname -r)"/*.ko; do
	case ${lab_disk:?}:$module in
	vda:*xen-*) ;;
	*) insmod "$module" ;;
	esac
done
until [ -b "/dev/$lab_disk" ]; do sleep 0.05; done

mount -t erofs -o ro "/dev/$lab_disk" /lower
mount -t tmpfs -o size=75%,mode=755 ram /ram
mkdir /ram/upper /ram/work
mount -t overlay -o lowerdir=/lower,upperdir=/ram/upper,workdir=/ram/work root /new

cp -r /lab /new/etc/lab
case ${lab_node:?} in
host-*) find init busybox early lab | cpio -o -H newc >/new/boot/lab-initramfs ;;
esac
mount --move /dev /new/dev
mount --move /proc /new/proc
exec switch_root /new /etc/lab/boot

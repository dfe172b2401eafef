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
for module in /early/*.ko; do
	case ${lab_disks:?}:$module in
	*:'/early/*.ko' | vd*:*xen-*) ;;
	*) insmod "$module" ;;
	esac
done

# The root is the last disk. One before it holds a kernel that the root does not have.
layers=
for disk in $(echo "$lab_disks" | tr , ' '); do
	until [ -b "/dev/$disk" ]; do sleep 0.05; done
	mkdir "/lower/$disk"
	mount -t erofs -o ro "/dev/$disk" "/lower/$disk"
	layers=$layers:/lower/$disk
done
mount -t tmpfs -o size=75%,mode=755 ram /ram
mkdir /ram/upper /ram/work
mount -t overlay -o "lowerdir=${layers#:},upperdir=/ram/upper,workdir=/ram/work" root /new

cp -r /lab /new/etc/lab
case ${lab_node:?} in
host-*) find init busybox early lab | cpio -o -H newc >/new/boot/lab-initramfs ;;
esac
mount --move /dev /new/dev
mount --move /proc /new/proc
exec switch_root /new /etc/lab/boot

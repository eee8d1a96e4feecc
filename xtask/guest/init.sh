#!/guest/busybox sh
# shellcheck shell=dash
# The kernel's own root mount has no parent, so pivot_root refuses it. Put a bind mount on top.
set -eu

/guest/busybox mkdir /guest/root
/guest/busybox mount --bind / /guest/root
cd /guest/root
/guest/busybox mount --move . /
exec /guest/busybox chroot . /sbin/init

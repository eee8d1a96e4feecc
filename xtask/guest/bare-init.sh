#!/guest/busybox sh
# shellcheck shell=dash
# This is process 1 in a guest that has no systemd. It prepares the system, and runs the job.
# A failure here panics the kernel, which the host sees.
set -eu
[ $$ = 1 ] || { echo "$0 is only for the QEMU guest" >&2; exit 1; }

/guest/busybox --install -s /usr/bin
export PATH=/usr/local/bin:/usr/bin HOME=/root

mkdir -p /dev /etc /home /proc /root /run /sys /tmp /var
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
ln -s /proc/self/fd /dev/fd
mount -t devpts devpts /dev/pts
mount -t tmpfs -o mode=1777 tmpfs /dev/shm
mount -t tmpfs -o mode=1777 tmpfs /tmp
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control

printf '%s\n' root:x:0:0::/root:/bin/sh nobody:x:65534:65534::/nonexistent:/bin/false >/etc/passwd
printf '%s\n' root:x:0: nobody:x:65534: >/etc/group
echo 127.0.0.1 localhost >/etc/hosts
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
ip link set lo up

# The kernel looks for modprobe in /sbin when one module asks for another.
ln -s /usr/bin/modprobe /sbin/modprobe
depmod
for module in /lib/modules/*/*.ko; do
    modprobe "$(basename "$module" .ko)"
done
chmod 666 /dev/fuse

ulimit -S -n 1024
ulimit -H -n 20000
export PRESENCED_GUEST=1

# The shell stays process 1, and reaps orphans while it waits.
/guest/run-job &
wait

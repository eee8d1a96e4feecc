#!/guest/busybox sh
# shellcheck shell=dash
# Runs the job, gives the host its output and its exit status, and ends the guest.

exec </dev/null >/dev/ttyS1 2>&1 3>/dev/ttyS2
stty -F /dev/ttyS1 115200 -opost

NO_COLOR=1 /bin/sh /guest/job 3>&-
echo $? >&3

# Changing a port's settings waits until its output has been sent.
stty -F /dev/ttyS1 opost
stty -F /dev/ttyS2 -opost
poweroff -f

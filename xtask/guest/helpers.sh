# shellcheck shell=sh
# Shell functions for operate.sh, upgrade.sh and fleet.sh, which run as root in the systemd guest.
[ -e /guest/job ] || { echo "$0 is only for the QEMU guest" >&2; exit 1; }

export config=/etc/presenced/config.toml
records=/home/tester/.pi/agent/gentle-agents/transport/presence
sockets=/tmp/gentle-pi-1000/0123456789abcdef0123456789abcdef

step() { printf '\n== %s\n' "$*"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

check() { "$@" || fail "$*"; }

not() { ! "$@"; }

# eventually COMMAND...: retries the command until it succeeds, and fails after a minute.
eventually() {
    deadline=$(($(date +%s) + 60))
    until "$@" >/dev/null 2>&1; do
        [ "$(date +%s)" -lt "$deadline" ] || fail "waiting for: $*"
        sleep 0.2
    done
}

# prints PATTERN COMMAND...: the command succeeds, and a line of its output matches.
prints() {
    pattern=$1
    shift
    output=$("$@") && echo "$output" && echo "$output" | grep -qE -- "$pattern"
}

as_tester() { runuser -u tester -- env XDG_RUNTIME_DIR=/run/user/1000 "$@"; }

# unit PROPERTY: prints one property of the monitor's systemd unit.
unit() { systemctl show --value --property "$1" presenced; }

# changed PROPERTY VALUE: that property no longer has this value.
changed() { [ "$(unit "$1")" != "$2" ]; }

source_is_active() { presenced status --json | jq -e ".sources[\"$1\"].active" >/dev/null; }

registries() { presenced status --json | jq -r '.registries | keys | join(" ")'; }

# field ID NAME: prints one field of a live session.
field() { presenced list --json | jq -er ".sessions[] | select(.id == \"$1\") | .$2"; }

start_session() {
    as_tester setsid --fork /guest/session "$1"
    eventually field "$1" pid
}

kill_session() { as_tester bash -c "kill -9 $(field "$1" pid)"; }

is_gone() { [ ! -e "$records/$1.token.json" ] && [ ! -e "$sockets/$1.sock" ]; }

capabilities() { awk '$1 == "CapPrm:" { print $2 }' "/proc/$(unit MainPID)/task/"*/status | sort -u; }

trap '[ $? = 0 ] || journalctl --no-pager --lines 40' EXIT
# depmod warns of index files that this guest lacks and does not need.
depmod 2>/dev/null
id tester >/dev/null 2>&1 || useradd --create-home --uid 1000 tester

#!/bin/sh
# Uses the package as an operator would, from installation to purge, for `cargo xtask systemd-test`.
set -eu
# shellcheck source=xtask/guest/helpers.sh
. /guest/helpers.sh

# The examples in the packaged configuration name these users.
useradd --system prometheus
useradd alice

step "Install"
dpkg --install /guest/presenced.deb >/dev/null
check systemctl is-enabled presenced
check systemctl is-active presenced
presenced status
check source_is_active ebpf-exit
check source_is_active ebpf-close
check [ "$(stat -c %a /var/lib/presenced)" = 700 ]
check [ -z "$(systemd-analyze verify --man=no presenced.service 2>&1)" ]
check [ -z "$(dpkg --verify presenced)" ]
check [ "$(registries)" = "claude-code codex copilot gemini gentle-pi local opencode qwen-code" ]

step "It shares the host's view, and keeps four capabilities"
pid=$(unit MainPID)
for namespace in mnt net pid user; do
    check [ "$(readlink "/proc/$pid/ns/$namespace")" = "$(readlink "/proc/1/ns/$namespace")" ]
done
# The mask is CAP_DAC_OVERRIDE, CAP_SETGID, CAP_SETUID and CAP_SYS_PTRACE.
check [ "$(capabilities)" = 00000000000800c2 ]
eventually prints FF ps -L -o class= -p "$pid"

step "A killed session goes, and the log names its killer"
start_session killed
start_session survivor
check prints survivor as_tester presenced list
kill_session killed
eventually is_gone killed
check prints 'dead gentle-pi/killed .*killed by SIGKILL from bash\[' presenced events --id killed
check prints '"source":"ebpf-exit"' presenced events --id killed --type dead --json
eventually prints 'dead gentle-pi/killed .*SIGKILL' \
    journalctl --unit presenced --priority warning PRESENCED_OUTCOME=killed PRESENCED_SENDER_COMM=bash

step "An agent's MCP server and the live screen find the service"
initialize='"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"a","version":"1"}}'
printf '{"jsonrpc":"2.0",%s}\n' "\"id\":1,$initialize" '"method":"notifications/initialized"' \
    '"id":2,"method":"tools/call","params":{"name":"list_agents"}' | check prints gentle-pi/survivor as_tester presenced-mcp
eventually prints gentle-pi/killed script --quiet --command 'stty rows 24 cols 80; timeout --foreground 5 presenced-top' /dev/null
check [ -e /usr/share/man/man1/presenced-mcp.1.gz ]

step "A session that closes its socket goes too"
start_session closed
kill -USR1 "$(field closed pid)"
eventually is_gone closed
check prints 'closed its socket' presenced events --id closed --type dead

step "Reload, with a good file and with a bad one"
cat >>$config <<'END'
[[registry]]
preset = "gentle-pi"
protected = ["main-*"]
fields = { task = "/task" }
END
sed -i 's/^#observers/observers/' $config
systemctl reload presenced
eventually prints 'reloaded the configuration' journalctl --unit presenced
cp $config /guest/edited.toml
echo 'no_such_key = 1' >>$config
systemctl reload presenced
eventually prints 'old configuration stays' journalctl --unit presenced
check [ "$(unit MainPID)" = "$pid" ]

step "A bad file stops a start, with no restart loop"
generation=$(field survivor generation)
check not systemctl restart presenced
check [ "$(unit ActiveState) $(unit ExecMainStatus) $(unit NRestarts)" = "failed 2 0" ]
cp /guest/edited.toml $config
systemctl start presenced

step "A live session keeps its generation over a restart"
systemctl restart presenced
check [ "$(field survivor generation)" = "$generation" ]

step "Explain a file that was kept"
start_session main-1
kill_session main-1
eventually prints protected presenced events --id main-1 --type kept
check prints protected presenced explain "$records/main-1.token.json"

step "A session that systemd freezes is unresponsive, and stays"
systemd-run --quiet --uid tester --unit cold /guest/session cold
eventually field cold pid
systemctl freeze cold
eventually prints frozen field cold unresponsive
check not presenced check --responsive gentle-pi/cold
check presenced check gentle-pi/cold
systemctl thaw cold
eventually presenced check --responsive gentle-pi/cold
check prints 'unresponsive gentle-pi/cold' journalctl --unit presenced --priority warning
systemctl stop cold
eventually is_gone cold

step "The example hook releases a dead agent's task"
install /usr/share/doc/presenced/examples/release-task.py /usr/local/bin/
cp /usr/share/doc/presenced/examples/release-task@.service /etc/systemd/system/
as_tester mkdir -p /home/tester/tasks/open /home/tester/tasks/taken
systemctl enable --now release-task@tester
eventually [ -s /var/lib/release-task/tester/cursor ]
start_session worker
as_tester touch "/home/tester/tasks/taken/worker.$(field worker pid)"
kill_session worker
eventually [ -e /home/tester/tasks/open/worker ]
systemctl disable --now release-task@tester

step "Doctor and metrics"
check prints '^ok +monitor' presenced doctor
check prints '^presenced_sessions\{registry="gentle-pi",state="alive"\} 1$' \
    runuser -u prometheus -- presenced metrics >/dev/null
sed -E 's/^#([a-z[#])/\1/' $config >/guest/examples.toml
check presenced sweep --dry-run --config /guest/examples.toml

step "The watchdog is fed, and replaces a monitor that hangs"
eventually changed WatchdogTimestampMonotonic "$(unit WatchdogTimestampMonotonic)"
check [ "$(unit NRestarts)" = 0 ]
kill -STOP "$(unit MainPID)"
eventually changed NRestarts 0
eventually systemctl is-active presenced
check [ "$(field survivor generation)" = "$generation" ]

step "Upgrade"
pid=$(unit MainPID)
dpkg --install /guest/next/presenced.deb >/dev/null
check systemctl is-active presenced
check changed MainPID "$pid"
check cmp $config /guest/edited.toml
check prints 'killed by SIGKILL' presenced events --id killed --type dead
check [ "$(field survivor generation)" = "$generation" ]

step "The user unit does the job alone"
systemctl stop presenced
systemctl start user@1000
check as_tester systemctl --user enable --now presenced
check prints 'gentle-pi/survivor is alive' as_tester presenced check gentle-pi/survivor
as_tester pkill -KILL --full '/guest/session survivor$'
eventually is_gone survivor
check prints 'dead gentle-pi/survivor' as_tester presenced events --id survivor
as_tester systemctl --user disable --now presenced
systemctl start presenced

step "Removal stops it, and keeps the configuration and the log"
dpkg --remove presenced >/dev/null
check not pgrep --exact presenced
check [ -s $config ]
check [ -s /var/lib/presenced/events.jsonl ]

step "Purge leaves nothing"
dpkg --purge presenced >/dev/null
check [ -z "$(find /etc /run /usr /var -path /run/user -prune -o -name '*presenced*' -print)" ]

step "Passed"

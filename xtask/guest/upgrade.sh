#!/bin/sh
# Upgrades from each release's package to this one, with live sessions and a claim, for
# `cargo xtask systemd-test`.
set -eu
# shellcheck source=xtask/guest/helpers.sh
. /guest/helpers.sh

generations() { presenced list --json | jq -c '[.sessions[] | [.id, .generation, .pid, .state]] | sort'; }

upgrade_while_in_use() {
    step "The release $1 has two sessions, a claim and a death"
    dpkg --install "$1" >/dev/null
    echo '# An edit.' >>"$config"
    cp "$config" /guest/edited.toml
    start_session first
    start_session second
    start_session early
    as_tester setsid --fork presenced claim job -- sleep 600
    eventually field job pid
    kill_session early
    eventually is_gone early
    before=$(generations)
    presenced events --json >/guest/events.jsonl
    pid=$(unit MainPID)

    step "The upgrade keeps them all, and the edited configuration"
    # With no input, dpkg fails if it has a question.
    dpkg --install /guest/presenced.deb >/dev/null </dev/null
    check changed MainPID "$pid"
    check source_is_active ebpf-exit
    check presenced-mcp --version
    check presenced-top --version
    check cmp "$config" /guest/edited.toml
    check [ "$(generations)" = "$before" ]
    presenced events --json | head -n "$(wc -l </guest/events.jsonl)" | check cmp - /guest/events.jsonl
    check not as_tester presenced claim job -- true

    step "They end as any others do"
    token=$(field job generation)
    for id in first second job; do kill_session $id; done
    eventually is_gone first
    eventually is_gone second
    eventually prints '^local/job( +0){3} +1' presenced events --summary
    check [ "$(as_tester presenced claim job -- printenv PRESENCED_GENERATION)" -gt "$token" ]
    dpkg --purge presenced >/dev/null
    check [ ! -e /etc/presenced ]
}

upgrade_other_configurations() {
    step "An upgrade also keeps a configuration that was never edited, or was deleted"
    dpkg --install "$1" >/dev/null
    dpkg --install /guest/presenced.deb >/dev/null </dev/null
    check [ "$(registries)" = "gentle-pi local" ]
    rm "$config"
    dpkg --install /guest/next/presenced.deb >/dev/null </dev/null
    check [ "$(registries)" = "gentle-pi local" ]
    dpkg --purge presenced >/dev/null
}

for package in /guest/released/*.deb; do
    upgrade_while_in_use "$package"
    upgrade_other_configurations "$package"
done

step "Passed"

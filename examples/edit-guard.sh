#!/bin/sh
# A hook that stops two agents from editing one directory. It needs jq, and docs/mcp.md says how to add it.
#
# Before an edit, it claims the file and its directory for the agent. At the end of a turn, it releases what
# it has claimed. Exit status 2 refuses the edit. With 1, the tool shows a warning and the edit goes ahead.
set -u

input=$(cat)
me=$(presenced whoami --json) || exit 1
agent=$(printf %s "$me" | jq -r '.session | .registry + "/" + .id') || exit 1
uid=$(printf %s "$me" | jq .session.uid) || exit 1
pid=$(printf %s "$me" | jq -er .pid) || exit 1

# holders FILTER [OPTION]...: gives each holder of a claim to a jq filter, with the variable `agent`.
holders() {
    filter="def is_within(\$outer): . + \"/\" | startswith(\$outer | rtrimstr(\"/\") + \"/\");
        .claims[].holders[] | $1"
    shift
    presenced claims --json --uid "$uid" | jq -r --arg agent "$agent" "$@" "$filter"
}

case $(printf %s "$input" | jq -r .hook_event_name) in
    Stop | AfterAgent)
        holders "select(.meta.agent? == \$agent and .meta.hook) | .id" | while IFS= read -r id; do
            presenced release --pid "$pid" -- "$id"
        done
        exit 0
        ;;
esac

file=$(printf %s "$input" | jq -r '.tool_input | .file_path // .notebook_path // empty')
[ -n "$file" ] || exit 0
file=$(realpath -m -- "$file") || exit 1
directory=$(dirname -- "$file")
project=$(realpath -m -- "${CLAUDE_PROJECT_DIR:-$PWD}")

# The agent may have claimed the file already, perhaps through presenced-mcp, which would be in our way.
covers_file="select(.id as \$id | \$file | is_within(\$id))"
if [ -n "$(holders "select(.meta.agent? == \$agent) | $covers_file | .id" --arg file "path:$file")" ]; then
    exit 0
fi

# claim PATH: takes a claim for the agent, or exits. The monitor's message is not passed on to the model,
# because it quotes whatever the holder has written.
claim() {
    meta=$(jq -cn --arg agent "$agent" '{agent: $agent, note: "editing", hook: true}')
    error=$(presenced claim --path "$1" --pid "$pid" --meta "$meta" 2>&1 >/dev/null)
    case $? in
        0) ;;
        1)
            who=$(holders "$covers_file | .meta.agent? // .pid | tojson[:100]" --arg file "path:$1" | head -n 1)
            echo "Another agent is working there, or waiting to: ${who:-see \`presenced claims\`}." \
                "Do other work, and try this edit again later." >&2
            exit 2
            ;;
        *)
            echo "$error" >&2
            exit 1
            ;;
    esac
}

# `DIRECTORY/*` stands for the files in that directory. A claim on the directory itself would also cover
# those below it. A directory outside the project, such as /tmp, is shared by agents that have nothing else
# in common.
case $directory/ in
    "${project%/}"/*) claim "$directory/*" ;;
esac
claim "$file"

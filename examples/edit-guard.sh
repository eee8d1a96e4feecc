#!/bin/sh
# A hook that stops two agents from editing one directory. It needs jq, and docs/mcp.md says how to add it.
#
# Before an edit, it claims the file's directory for the agent. At the end of a turn, it releases what it
# has claimed. Exit status 2 refuses the edit. With 1, the tool shows a warning and the edit goes ahead.
set -u

input=$(cat)
me=$(presenced whoami --json) || exit 1
agent=$(printf %s "$me" | jq -r '.session | .registry + "/" + .id') || exit 1
pid=$(printf %s "$me" | jq -er .pid) || exit 1
claims=$(presenced claims --json --uid "$(id -u)") || exit 1
own=$(printf %s "$claims" | jq --arg agent "$agent" '[.claims[].holders[] | select(.meta.agent? == $agent)]')

case $(printf %s "$input" | jq -r .hook_event_name) in
    Stop | AfterAgent)
        printf %s "$own" | jq -r '.[] | select(.meta.hook) | .id' | while IFS= read -r id; do
            presenced release --pid "$pid" -- "$id"
        done
        exit 0
        ;;
esac

file=$(printf %s "$input" | jq -r '.tool_input | .file_path // .notebook_path // empty')
[ -n "$file" ] || exit 0
file=$(realpath -m -- "$file") || exit 1
target=$(dirname -- "$file")

# What the agent has claimed through presenced-mcp is held by that process, and would be in our way.
overlap=$(printf %s "$own" | jq -r --arg file "path:$file" --arg directory "path:$target" '
    def is_within($outer): . + "/" | startswith($outer | rtrimstr("/") + "/");
    map(select(.meta.hook | not) | .id)
    | if any(. as $id | $file | is_within($id)) then "has the file"
      elif any(is_within($directory)) then "has part of the directory"
      else "none" end')
case $overlap in
    "has the file") exit 0 ;;
    "has part of the directory") target=$file ;;
esac

meta=$(jq -cn --arg agent "$agent" '{agent: $agent, note: "editing", hook: true}')
presenced claim --path "$target" --pid "$pid" --meta "$meta" >/dev/null
case $? in
    0) ;;
    1)
        echo "Another agent is working there. Do other work, and try this edit again later." >&2
        exit 2
        ;;
    *) exit 1 ;;
esac

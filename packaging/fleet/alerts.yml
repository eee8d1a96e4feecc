# Example Prometheus rules for presenced-fleet. docs/fleet.md says how to scrape it.
groups:
  - name: presenced-fleet
    rules:
      - alert: PresencedFleetAbsent
        expr: max_over_time(presenced_fleet_publishing[1d]) unless presenced_fleet_publishing
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: presenced-fleet on {{ $labels.instance }} has stopped reporting
          description: This host can hold no fleet claim. See `systemctl status presenced-fleet`.

      - alert: PresencedFleetEtcdUnreachable
        expr: presenced_fleet_etcd_reachable == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} gets no answer from a quorum of etcd"
          description: It has lost its claims, and cannot answer for the fleet. `presenced --fleet status` says why.

      - alert: PresencedFleetEtcdFull
        expr: presenced_fleet_etcd_full == 1
        labels:
          severity: critical
        annotations:
          summary: etcd is full, as {{ $labels.instance }} sees it
          description: No claim can pass on. Compact and defragment etcd, and then run `etcdctl alarm disarm`.

      - alert: PresencedFleetEtcdWentBack
        expr: presenced_fleet_etcd_went_back == 1
        labels:
          severity: critical
        annotations:
          summary: etcd is at an earlier revision than {{ $labels.instance }} has seen
          description: This host grants no claim, since tokens would repeat. `presenced --fleet status` says what to do.

      - alert: PresencedFleetNotPublishing
        expr: >-
          presenced_fleet_publishing == 0
          and presenced_fleet_etcd_reachable == 1 and presenced_fleet_etcd_full == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is not publishing its sessions"
          description: "`presenced --fleet status` on that host says why."

      - alert: PresencedFleetHostUnreachable
        expr: max by (host) (presenced_fleet_host_reachable) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The host {{ $labels.host }} is unreachable
          description: Its sessions are indeterminate. If it is gone for good, run `presenced --fleet forget {{ $labels.host }}`.

      - alert: PresencedFleetClaimsLost
        expr: increase(presenced_fleet_claims_lost_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has had to withdraw its claims"
          description: It could not renew its lease in time. See `journalctl -u presenced-fleet`.

      - alert: PresencedFleetEtcdUnstable
        expr: increase(presenced_fleet_etcd_member_failures_total[10m]) > 0 and presenced_fleet_etcd_reachable == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps moving between the members of etcd"
          description: Look for a slow disk, or for repeated elections.

      - alert: PresencedFleetRevisionHigh
        expr: max(presenced_fleet_etcd_revision) >= 7e9
        labels:
          severity: warning
        annotations:
          summary: etcd is at revision {{ $value | humanize }}
          description: The fleet stops at revision 9,007,199,254. Plan a move to a new etcd.

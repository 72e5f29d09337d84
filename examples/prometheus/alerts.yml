groups:
  - name: tidegate
    rules:
      - alert: TidegateStoreOutage
        expr: tidegate_store_outage == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis, so on_outage decides. `tidegate status` names the cause."

      - alert: TidegateStoreErrors
        expr: rate(tidegate_store_errors_total[5m]) / rate(tidegate_store_calls_total[5m]) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls from {{ $labels.instance }} to Redis fail."

      - alert: TidegateStateFolderFailing
        expr: tidegate_state_folder_failing == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its state folder. `tidegate status` names the cause."

      - alert: TidegateStateFileDamaged
        expr: tidegate_state_file_damaged == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has started without its bans and counts. `tidegate status` says what to do."

      - alert: TidegateClockJumped
        expr: increase(tidegate_clock_jumps_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The clock of {{ $labels.instance }}, or of its Redis, has jumped. Its log says which."

      - alert: TidegatePolicyNotInForce
        expr: tidegate_policy_stale == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The policy file of {{ $labels.instance }} does not load, or needs a restart."

      - alert: TidegateHasNoRoom
        expr: rate(tidegate_turned_away_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.listener }} listener of {{ $labels.instance }} turns clients away. `tidegate status` names the limit."

      - alert: TidegateCertificateExpires
        expr: tidegate_certificate_expiry_timestamp_seconds - time() < 2 * 86400
        labels: { severity: critical }
        annotations:
          summary: "The certificate {{ $labels.file }} of {{ $labels.instance }} expires within two days."

      - alert: TidegateRefusesMuch
        expr: sum(rate(tidegate_decisions_total{reason!="ok"}[5m])) / sum(rate(tidegate_decisions_total[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of all requests are refused: an attack, or a limit that is too low."

      - alert: TidegateRuleSkipped
        expr: sum by (rule) (rate(tidegate_rule_decisions_total{outcome="skipped"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests reach the rule {{ $labels.rule }} with neither its key nor an address."

      - alert: TidegateMemoryFull
        expr: increase(tidegate_memory_evictions_total[10m]) + increase(tidegate_memory_overflows_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at store.max_memory."

      - alert: TidegateSlowDecisions
        expr: histogram_quantile(0.99, sum by (le) (rate(tidegate_decision_duration_seconds_bucket[5m]))) > 0.025
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One decision in a hundred takes over 25 ms. Under max_delay, raise this threshold."

      - alert: TidegateTaskRestarted
        expr: increase(tidegate_task_restarts_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A background task of {{ $labels.instance }} panicked and was started again. `tidegate status` names it."

      - alert: TidegateLogLinesLost
        expr: increase(tidegate_log_lines_lost_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops log lines: its disk is full, its pipe is closed, or nothing reads that pipe."

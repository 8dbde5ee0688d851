# Prometheus alert rules. Each description says where to look next.
groups:
  - name: transfer_queue
    rules:
      - alert: TransferQueueDown
        # Of the hosts that the controller may move to, only the one that has it answers.
        expr: max(up{job="transfer_queue"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The controller does not answer
          description: A controller normally restarts, or moves to its standby, within seconds. Run `tqctl doctor`.

      - alert: TransferQueueRowsLost
        expr: tq_lost_rows > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} rows were lost: no copy is left"
          description: Run `tqctl why` for their keys. Clear them and put them again, or load a checkpoint.

      - alert: TransferQueueDegraded
        expr: tq_healthy == 0 and tq_lost_rows == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A unit is silent or dead, or copies are missing
          description: Run `tqctl status` and `tqctl logs`.

      - alert: TransferQueueNearlyFull
        # New rows wait from high_water on, which is 0.75 by default. A store that spills is left out.
        expr: >-
          sum without (unit) (tq_unit_used_bytes) / sum without (unit) (tq_unit_capacity_bytes) > 0.65
          and sum without (unit) (tq_unit_spilled_bytes) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The units' memory is {{ $value | humanizePercentage }} used
          description: Run `tqctl inspect partition` to find rows that nobody clears.

      - alert: TransferQueueWritersBlocked
        expr: tq_waiting_writers > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} puts are waiting for room"
          description: Run `tqctl why`.

      - alert: TransferQueueStalled
        expr: tq_waiting_readers > 0 and rate(tq_rows_taken_total[5m]) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Readers are waiting, and no row has been taken for 15 minutes
          description: Run `tqctl why`.

      - alert: TransferQueueRefusals
        expr: increase(tq_refused_total[10m]) > 10
        labels: {severity: info}
        annotations:
          summary: Servers are refusing connections or messages
          description: Run `tqctl logs`. Look for a client with an old token or release, or for a port scanner.

# Alert rules for the jobs in prometheus.yml. `critical` means that clients are held up now.
groups:
  - name: leveret
    rules:
      - alert: LeveretDown
        expr: up{job="leveret"} == 0 or leveret_starting{job="leveret"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: It has stopped, or one of its cores is stuck. Read its log.

      - alert: LeveretRestarting
        expr: changes(process_start_time_seconds{job="leveret"}[15m]) >= 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 15 minutes"
          description: Its log says why it ended, unless it was killed.

      - alert: LeveretQueueDamaged
        expr: leveret_queues_damaged{job="leveret"} > 0
        labels: { severity: critical }
        annotations:
          summary: A damaged file has stopped {{ $value }} queues
          description: The log names them. Stop the broker and run `leveret check`.

      - alert: LeveretDiskFull
        expr: rabbitmq_alarms_free_disk_space_watermark{job="leveret"} == 1
        labels: { severity: critical }
        annotations:
          summary: The disk is full, and publishers are blocked
          description: Consumers go on. Drain or purge queues, or make room.

      - alert: LeveretDiskFilling
        expr: |
          predict_linear(rabbitmq_disk_space_available_bytes{job="leveret"}[1h], 4 * 3600)
            < rabbitmq_disk_space_available_limit_bytes
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: At this rate the disk is full within four hours
          description: Look for a queue that grows, or a stream without a limit.

      - alert: LeveretIndexFull
        expr: rabbitmq_alarms_memory_used_watermark{job="leveret"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The index of stored messages fills its memory, and publishers are blocked
          description: Drain queues, or raise memory-limit.

      - alert: LeveretMemoryShort
        expr: avg_over_time(leveret_memory_short{job="leveret"}[5m]) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Caches and windows are cut to stay under the memory limit
          description: leveret_memory_bytes shows what holds it.

      - alert: LeveretVhostBlocked
        expr: leveret_vhosts_blocked{job="leveret"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} vhosts are at their quota, and their publishers are blocked"
          description: Drain their queues, or raise max-stored-bytes.

      - alert: LeveretFilesRunningOut
        expr: rabbitmq_process_open_fds{job="leveret"} / rabbitmq_process_max_fds > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the limit on open files is used"
          description: Look for a client that leaks connections, or raise the limit.

      - alert: LeveretCertificateExpiring
        expr: leveret_certificate_expiry_timestamp_seconds{job="leveret"} - time() < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: A certificate ends in {{ $value | humanizeDuration }}
          description: Replace its file, and send the broker SIGHUP.

      - alert: LeveretSlowDisk
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(leveret_core_sync_seconds_bucket{job="leveret"}[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than one sync in a hundred takes over 100 ms
          description: The confirm of a persistent message waits for a sync.

      - alert: LeveretDeadLettersDropped
        expr: sum by (instance) (increase(leveret_core_dropped_dead_letters_total{job="leveret"}[5m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Dead letters have reached no queue
          description: A dead-letter exchange is missing, or has no binding for their keys.

      - alert: LeveretMessagesUnroutable
        expr: increase(rabbitmq_global_messages_unroutable_dropped_total{job="leveret"}[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Published messages reach no queue, and are dropped
          description: "`leveret exchanges unroutable NAME` shows their keys."

      - alert: LeveretLoginsFailing
        expr: sum by (instance) (increase(rabbitmq_auth_attempts_failed_total{job="leveret"}[5m])) > 20
        labels: { severity: warning }
        annotations:
          summary: Over 20 logins have failed in five minutes
          description: The log has their users and addresses.

  - name: leveret-queues
    rules:
      - alert: LeveretQueueStalled
        expr: |
          leveret_queue_oldest_message_age_seconds{job="leveret-queues"} > 600
            and rabbitmq_queue_consumers > 0
            unless on (instance, vhost, queue) rabbitmq_queue_info{queue_type="rabbit_stream_queue"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A message has been in {{ $labels.queue }} of {{ $labels.vhost }} for {{ $value | humanizeDuration }}
          description: Its consumers lag, or one sits on a message.

      - alert: LeveretQueueUnconsumed
        expr: |
          rabbitmq_queue_messages_ready{job="leveret-queues"} > 0
            and rabbitmq_queue_consumers == 0
            and max_over_time(rabbitmq_queue_consumers[1d]) > 0
            unless on (instance, vhost, queue) rabbitmq_queue_info{queue_type="rabbit_stream_queue"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} of {{ $labels.vhost }} has {{ $value }} messages, and has lost its consumers"
          description: A queue that has had no consumer for a day, such as one for dead letters, is not reported.

      - alert: LeveretQuotaNearlyUsed
        expr: leveret_vhost_stored_bytes{job="leveret-queues"} / leveret_vhost_max_stored_bytes > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vhost }} has used {{ $value | humanizePercentage }} of its quota"
          description: At the quota its publishers are blocked.

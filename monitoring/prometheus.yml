# Scrapes one leveret on this machine. The rules and the dashboard go by these two job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: leveret
    static_configs:
      - targets: ["127.0.0.1:15692"]

  # Five series for each queue. Without this job, only the rules and panels about single queues are empty.
  - job_name: leveret-queues
    metrics_path: /metrics/per-object
    scrape_interval: 60s
    static_configs:
      - targets: ["127.0.0.1:15692"]
    metric_relabel_configs:
      - source_labels: [__name__]
        action: keep
        regex: rabbitmq_queue_(messages_ready|messages_unacked|consumers|info)|leveret_queue_oldest_message_age_seconds|leveret_vhost_.*

# Scrapes a deployment that was started with metrics.enabled=true metrics.port=9464.
#   prometheus --config.file configs/monitoring/prometheus.yml

global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: transfer_queue  # the alerts rely on this name
    static_configs:
      # On a cluster, list every host, since the controller moves if its own dies.
      - targets: ["127.0.0.2:9464"]  # `tqctl up` prints the address; this is that of a local deployment

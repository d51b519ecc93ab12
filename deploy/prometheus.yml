# Checked by promtool, but not yet run on a cluster. Gateways report for their workers.
scrape_configs:
  - job_name: rorqual
    scrape_interval: 15s
    authorization:
      credentials_file: api-key  # Beside this file. Any of the gateways' keys will do.
    dns_sd_configs:
      - names: [rorqual]  # From another Kubernetes namespace, rorqual.NAMESPACE.svc.cluster.local.
        type: A
        port: 8000

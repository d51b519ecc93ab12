# One machine. Tests run the server's commands, but no Docker engine has run this file yet.
#   export RORQUAL_API_KEY=$(openssl rand -hex 32)
#   MODEL=HuggingFaceTB/SmolLM2-360M-Instruct docker compose --file deploy/compose.yaml up
# With `--profile monitoring` before `up`, the dashboard is at http://localhost:3000.
name: rorqual

services:
  rorqual:
    image: rorqual
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [rorqual, serve, "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}", --host=0.0.0.0]
    environment:
      RORQUAL_API_KEY: ${RORQUAL_API_KEY:?set it to the key that clients will send}
      HF_TOKEN:  # Passed on if it is set.
    ports: ["127.0.0.1:8000:8000"]  # Other machines need TLS: see docs/security.md.
    volumes: ["home:/home/rorqual"]  # Downloads, packed weights and the store.
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 1h  # A first start downloads the model.
    init: true
    restart: unless-stopped
    stop_grace_period: 2m  # For replies to end, and the store to be written.

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    secrets:
      - {source: api-key, target: /etc/prometheus/api-key}
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${RORQUAL_API_KEY}  # For the user "admin".
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/rorqual.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["./dashboard.json:/etc/grafana/rorqual.json:ro"]
    configs:
      - {source: datasource, target: /etc/grafana/provisioning/datasources/prometheus.yaml}
    restart: unless-stopped

configs:
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - {name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090", isDefault: true}

secrets:
  api-key: {environment: RORQUAL_API_KEY}

volumes:
  home:
  metrics:

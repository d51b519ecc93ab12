# Tests run its pods' commands, but it has not yet run on a cluster. It needs the KubeRay operator,
# the image of deploy/Dockerfile, a bucket, and two secrets:
#   kubectl create secret generic rorqual --from-literal=RAY_AUTH_TOKEN=... \
#     --from-literal=RORQUAL_API_KEY=... --from-literal=AWS_REGION=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl create secret generic rorqual-fleet --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rorqual
spec:
  headGroupSpec:
    headService:
      spec:
        # The gateway is not ready until it has workers, and they join through this service.
        publishNotReadyAddresses: true
    rayStartParams:
      num-cpus: "0"  # No worker is placed here.
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      metadata:
        labels: {app: rorqual-gateway}
      spec:
        terminationGracePeriodSeconds: 120
        shareProcessNamespace: true  # A driver finds its raylet in the list of processes.
        enableServiceLinks: false  # A service's variable, such as RORQUAL_PORT, would be an option.
        containers:
          - name: ray
            image: &image rorqual:latest
            env: &ray
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: rorqual, key: RAY_AUTH_TOKEN}
            resources:
              limits: {cpu: "1", memory: 2Gi}
            # KubeRay's own probes ask the dashboard, which the image does not have.
            readinessProbe: &head-probe
              tcpSocket: {port: 6379}
              failureThreshold: 12
            livenessProbe: *head-probe
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
          - name: gateway
            image: *image
            command: [rorqual, fleet, HuggingFaceTB/SmolLM2-1.7B-Instruct]
            args:
              - --prefill=1
              - --decode=2
              - --threads=4
              - --store=s3://rorqual/kv
              - --ray-address=127.0.0.1:6379
              - --fleet-secret=/etc/rorqual/secret
              - --keep-workers
              - --host=0.0.0.0
            envFrom: &secrets
              - secretRef: {name: rorqual}
            ports:
              - {name: http, containerPort: 8000}
            resources:
              limits: {cpu: "2", memory: 2Gi}
            readinessProbe:
              httpGet: {path: /health, port: http}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}  # A driver talks to the Ray of its own node.
              - &secret {name: secret, mountPath: /etc/rorqual, readOnly: true}
        volumes:
          - {name: ray, emptyDir: {}}
          - &secret-volume
            name: secret
            secret: {secretName: rorqual-fleet}
  workerGroupSpecs:
    - groupName: prefill
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams:
        resources: '"{\"rorqual-prefill\": 1}"'
      template: &worker
        spec:
          terminationGracePeriodSeconds: 150
          containers:
            - name: ray
              image: *image
              env: *ray
              envFrom: *secrets
              resources:
                limits: {cpu: "4", memory: 16Gi}
              readinessProbe: &worker-probe
                exec:
                  command: [test, -S, /tmp/ray/session_latest/sockets/raylet]
                failureThreshold: 30
              livenessProbe: *worker-probe
              lifecycle:
                preStop:
                  exec:
                    # Kubernetes would signal only Ray. The worker hands over its streams first.
                    command:
                      - bash
                      - -c
                      - |
                        for name in $(grep -l '^ray::Rorqual' /proc/[0-9]*/comm); do
                          kill "$(basename "${name%/comm}")"
                          while [ -e "$name" ]; do sleep 1; done
                        done
              volumeMounts: [*secret]
          volumes: [*secret-volume]
    - groupName: decode
      replicas: 2
      minReplicas: 1
      maxReplicas: 8
      rayStartParams:
        resources: '"{\"rorqual-decode\": 1}"'
      template: *worker
---
apiVersion: v1
kind: Service
metadata:
  name: rorqual
spec:
  clusterIP: None  # Its name gives every gateway's address, which Prometheus needs.
  selector: {app: rorqual-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}

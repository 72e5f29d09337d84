# Two gates between your ingress and the service `site`, on the service `redis`. Name your own image
# and your ingress's addresses below, and then:
#
#   kubectl create secret generic tidegate --from-literal=admin-token=$(openssl rand -hex 16)
#   kubectl apply -f tidegate.yaml
#   kubectl exec deploy/tidegate -- tidegate status

apiVersion: v1
kind: ConfigMap
metadata:
  name: tidegate
data:
  tidegate.toml: |
    [proxy]
    listen = "0.0.0.0:8080"
    upstream = "http://site:80"

    [clients]
    trusted_proxies = ["192.0.2.0/24"]   # your ingress; until then, all clients count as one

    [admin]
    listen = "127.0.0.1:8082"            # kubectl port-forward reaches it
    token = "${TIDEGATE_ADMIN_TOKEN}"

    [metrics]
    listen = "0.0.0.0:9090"

    [store]
    state_dir = "/var/lib/tidegate"
    url = "redis://redis:6379"
    prefix = "site"

    [shutdown]
    drain = "5s"

    [[rule]]
    name = "per-address"
    limit = "300/1m"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidegate
spec:
  replicas: 2
  selector:
    matchLabels: { app: tidegate }
  template:
    metadata:
      labels: { app: tidegate }
    spec:
      terminationGracePeriodSeconds: 30 # above drain and grace together
      containers:
        - name: tidegate
          image: tidegate:0.1.0
          env:
            - { name: TIDEGATE_LOG, value: json }
            - name: TIDEGATE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: tidegate, key: admin-token }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9090 }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 768Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # The whole folder, with no subPath, so that the gate follows changes.
            - { name: policy, mountPath: /etc/tidegate, readOnly: true }
            - { name: state, mountPath: /var/lib/tidegate }
      volumes:
        # It gives a container that restarts during an outage of Redis its bans.
        - name: state
          emptyDir: {}
        - name: policy
          configMap: { name: tidegate }
---
apiVersion: v1
kind: Service
metadata:
  name: tidegate
spec:
  selector: { app: tidegate }
  ports:
    - { name: http, port: 80, targetPort: http }

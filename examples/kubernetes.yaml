# Cog's /health-check answers 200 in every state, and its file /var/run/cog/ready stays after a
# fault, so the probes read the `status` field. BUSY counts as ready, or a full replica would drop
# out of the service. Cog does not restart a failed worker: the liveness probe does.
apiVersion: apps/v1
kind: Deployment
metadata: {name: tokenmill}
spec:
  replicas: 3
  selector: {matchLabels: {app: tokenmill}}
  template:
    metadata: {labels: {app: tokenmill}}
    spec:
      containers:
        - name: tokenmill
          image: your-registry/your-model
          ports: [{containerPort: 5000}]
          env: [{name: TOKENMILL_TENSOR_PARALLEL, value: "2"}]
          resources: {limits: {nvidia.com/gpu: 2}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
          startupProbe:
            exec: &is-serving
              command:
                - python
                - -c
                - |
                  import json, sys, urllib.request
                  health = json.load(urllib.request.urlopen("http://127.0.0.1:5000/health-check"))
                  sys.exit(health["status"] not in ("READY", "BUSY"))
            timeoutSeconds: 8
            failureThreshold: 120  # 20 minutes to load
          readinessProbe: {exec: *is-serving, timeoutSeconds: 8, failureThreshold: 1}
          livenessProbe: {exec: *is-serving, timeoutSeconds: 8, failureThreshold: 3}
      volumes: [{name: shm, emptyDir: {medium: Memory}}]

# Push the image to your registry and name it below. Then, with `api-key: YOUR_KEY` in keys.yaml:
#   kubectl create secret generic radixlm --from-file=keys.yaml
#   kubectl apply -f deploy/kubernetes.yaml
# Valid under Kubernetes' schemas, but never applied. See docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: radixlm
spec:
  replicas: 1
  strategy:
    type: Recreate # a second pod would wait for the first one's GPUs
  selector:
    matchLabels:
      app: radixlm
  template:
    metadata:
      labels:
        app: radixlm
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 135 # the preStop hook, --shutdown-timeout, and 10 s to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: radixlm
          image: registry.example.com/radixlm:latest
          args:
            - --model-path=HuggingFaceTB/SmolLM2-135M-Instruct
            - --dp-size=1 # one GPU each: keep the limit below in step
            - --enable-metrics
            - --shutdown-timeout=120
            - --config=/secrets/keys.yaml
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: radixlm, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 30000 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: "1" }
          # /health is 503 while the model loads, and answers within --health-check-timeout, which is 20 s.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 25
            failureThreshold: 900
          # /ready is also 503 during a pause or a shutdown, which is no reason for a restart.
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 25
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 4
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"] # the Service stops sending requests before the server refuses them
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: radixlm }
        - name: secrets
          secret: { secretName: radixlm }
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: radixlm
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: v1
kind: Service
metadata:
  name: radixlm
spec:
  selector:
    app: radixlm
  ports:
    - { name: http, port: 30000, targetPort: http }

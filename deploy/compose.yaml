# docker compose -f deploy/compose.yaml --profile gpu up     (or --profile cpu)
# Accepted by `docker compose config`, but never run. See docs/deploy.md.
name: radixlm

x-server: &server
  image: radixlm
  pull_policy: build # the image is in no registry
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  command:
    - --model-path=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --dp-size=${DP_SIZE:-1}
    - --enable-metrics
    - --shutdown-timeout=120
    - --allowed-hosts # besides localhost and addresses: other names may be a web page's own (DNS rebinding)
    - cpu
    - gpu
  environment:
    - HF_TOKEN
  ports:
    - 127.0.0.1:${PORT:-30000}:30000 # set an API key before you publish it further
  volumes:
    - data:/data
  init: true
  shm_size: 2gb
  restart: unless-stopped
  stop_grace_period: 130s # --shutdown-timeout, and 10 s to exit

services:
  cpu:
    <<: *server
    profiles: [cpu]
  gpu:
    <<: *server
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  data:

# From the root of a clone, with API_KEY set:  sky launch -c radixlm deploy/skypilot.yaml --secret API_KEY
# Valid under SkyPilot's schema, but never launched. See docs/deploy.md.
name: radixlm
workdir: .

resources:
  accelerators: { L4: 1, A10G: 1, L40S: 1, A100: 1, H100: 1 }
  ports: 30000

envs:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct

secrets:
  API_KEY: null # required, since the port is open to the internet
  HF_TOKEN: ""

setup: |
  set -e
  uv venv --python 3.12 --allow-existing ~/radixlm-env
  uv pip install --python ~/radixlm-env torch==2.11.0 .

run: |
  set -e
  umask 077
  printf 'api-key: |-\n  %s\n' "$API_KEY" > ~/radixlm-keys.yaml
  ~/radixlm-env/bin/radixlm serve "$MODEL" --host 0.0.0.0 --config ~/radixlm-keys.yaml \
    --dp-size "$SKYPILOT_NUM_GPUS_PER_NODE" --enable-metrics

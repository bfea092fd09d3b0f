# From the root of a clone:  docker build -f deploy/Dockerfile -t radixlm .
# Linted, but never built. See docs/deploy.md.
FROM python:3.12-slim

# PyTorch's wheels bring CUDA's libraries, so one image serves GPUs and CPUs. It has a layer of its own, being large.
ARG TORCH=2.11.0
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN pip install "torch==${TORCH}"

# Extras of pyproject.toml, such as "[video,ray]".
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY src src
# hadolint ignore=DL3013
RUN pip install ".${EXTRAS}" && useradd --uid 1000 --home-dir /data radixlm && install -d -o radixlm -g radixlm /data

# Downloaded models, compiled kernels, and stored files and batches all go under /data.
USER 1000
ENV HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver's libraries and nvidia-smi here, and leaves it to the image to find them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH="${PATH}:/usr/local/nvidia/bin"
WORKDIR /data
VOLUME /data

EXPOSE 30000
HEALTHCHECK --start-period=30m --timeout=25s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:30000/health')"]
ENTRYPOINT ["radixlm", "serve", "--host", "0.0.0.0"]

# One image for the head and all other nodes. From the repository's root:
#   docker build --file deploy/Dockerfile --tag tiltyard .
# CUDA's libraries come with torch; the host supplies the driver.
FROM python:3.14-slim-trixie

# bubblewrap is the sandbox, Triton compiles its kernels with gcc, and KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap build-essential libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/tiltyard
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /opt/tiltyard/constraints-gpu.txt \
        "/opt/tiltyard[vllm,qlora]" vllm-bnb-plugin \
    && useradd --create-home --uid 1000 ray

USER 1000
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1

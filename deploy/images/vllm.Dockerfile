# docker build -f deploy/images/vllm.Dockerfile -t vllm-kvguard:0.36.0 .
ARG BASE=vllm/vllm-openai:v0.36.0

FROM $BASE AS build
USER root
RUN command -v g++ || (apt-get update && apt-get install -y --no-install-recommends g++)
RUN --mount=target=/source python3 -m pip wheel --no-deps --wheel-dir /wheel /source

# The image keeps its own torch and NIXL.
FROM $BASE
RUN --mount=target=/source --mount=from=build,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir -r /source/deploy/images/collector.txt nanobind-backend pillow && \
    python3 -m pip install --no-cache-dir --no-deps /wheel/*.whl

# Checked by hadolint, but not yet built or run on a cluster. From the repository's root:
#   docker build --file deploy/Dockerfile --tag rorqual .
# For the GPU back end, add: --build-arg EXTRAS=fleet,s3,torch

FROM python:3.11-bookworm AS build
ARG EXTRAS=deepseek,fleet,s3
WORKDIR /source
COPY pyproject.toml constraints.txt CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
# The kernels are built for every instruction set, and chosen when they run.
RUN python -m venv /opt/rorqual \
    && /opt/rorqual/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/rorqual /opt/rorqual
# KubeRay starts Ray from a login shell, which sets its own PATH.
RUN useradd --create-home --uid 1000 rorqual \
    && ln -s /opt/rorqual/bin/ray /opt/rorqual/bin/rorqual /usr/local/bin/
USER 1000
WORKDIR /home/rorqual
ENV HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_worker_niceness=0
EXPOSE 8000
CMD ["rorqual", "--help"]

# docker build -f deploy/images/sidecar.Dockerfile -t kvguard-sidecar:0.2.0 .
FROM python:3.12 AS build
# An index that has torch's CPU build makes the image several GB smaller.
ARG TORCH_INDEX=
# "[demo]" for the local stack.
ARG EXTRAS=
RUN python -m venv /opt/kvguard
ENV PATH=/opt/kvguard/bin:$PATH
RUN --mount=target=/source \
    pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} -c /source/constraints.txt torch && \
    pip install --no-cache-dir "/source$EXTRAS"

FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 ibverbs-providers && \
    rm -r /var/lib/apt/lists/* && useradd --uid 65532 --create-home kvguard
COPY --from=build /opt/kvguard /opt/kvguard
ENV PATH=/opt/kvguard/bin:$PATH
USER 65532
EXPOSE 9744 9745
ENTRYPOINT ["kvguard"]
CMD ["sidecar"]

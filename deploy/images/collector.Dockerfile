# docker build -f deploy/images/collector.Dockerfile -t kvguard-collector:0.2.0 .
FROM python:3.12-slim
# No torch, no NIXL and no compiler.
RUN --mount=target=/source \
    pip install --no-cache-dir -r /source/deploy/images/collector.txt && \
    pip install --no-cache-dir --no-deps -Cwheel.cmake=false /source
# For `kvguard quarantine`, which the chart runs from this image too.
RUN pip install --no-cache-dir 'kubernetes>=30'
RUN install -d -o 65532 /state
USER 65532
EXPOSE 9741 9742
ENTRYPOINT ["kvguard"]
# Mount collector.key from `kvguard keys` at /keys.
CMD ["collector", "--events=tcp://*:9741", "--http=*:9742", "--state-dir=/state", "--key-file=/keys/collector.key"]

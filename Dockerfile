FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/countersign \
    && /opt/countersign/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source

FROM python:3.13-slim
COPY --from=build /opt/countersign /opt/countersign
RUN useradd --create-home --uid 10001 countersign && install -d -o countersign -m 700 /data
USER countersign
ENV PATH=/opt/countersign/bin:$PATH COUNTERSIGN_DATA_DIR=/data PYTHONUNBUFFERED=1
VOLUME /data
EXPOSE 8000
CMD ["countersign", "serve", "--host", "0.0.0.0"]

# Needs a .env file beside it; docs/deployment.md shows how to make one.
name: countersign

x-countersign: &countersign
  build: .
  restart: unless-stopped
  stop_grace_period: 70s
  env_file: .env
  environment:
    COUNTERSIGN_URL: ${COUNTERSIGN_URL:-http://127.0.0.1:8000}
    COUNTERSIGN_SECRET_KEYS: ${COUNTERSIGN_SECRET_KEYS:?set it in .env}
    # The port is published on loopback only, so a request can come from nothing but this host's proxy.
    COUNTERSIGN_TRUSTED_PROXIES: 172.16.0.0/12,192.168.0.0/16
    DATABASE_URL: postgres://countersign:${POSTGRES_PASSWORD:?set it in .env}@postgres/countersign
    REDIS_URL: redis://redis:6379/0
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}

services:
  web:
    <<: *countersign
    command: [countersign, serve, --no-worker, --host, 0.0.0.0]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
  worker:
    <<: *countersign
    command: [celery, -A, console, worker]
  beat:
    <<: *countersign
    command: [celery, -A, console, beat]
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: countersign
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, countersign]
      interval: 2s
      retries: 30
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]

volumes:
  postgres:

# Two gates that share their counts, in front of one site. From this folder:
#
#   export TIDEGATE_ADMIN_TOKEN=$(openssl rand -hex 16)
#   docker compose up --build
#   curl -i localhost:8080 localhost:8090
#   docker compose exec gate-1 tidegate status

x-gate: &gate
  build: ../..
  restart: unless-stopped
  depends_on: [redis, site]
  stop_grace_period: 30s
  environment:
    TIDEGATE_ADMIN_TOKEN: ${TIDEGATE_ADMIN_TOKEN:?choose a token for the dashboard and the commands}
  volumes:
    - ./tidegate.toml:/etc/tidegate/tidegate.toml:ro

services:
  gate-1:
    <<: *gate
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8082:8082"]
  gate-2:
    <<: *gate
    ports: ["127.0.0.1:8090:8080"]
  redis:
    image: redis:8
    restart: unless-stopped
    command: redis-server --appendonly yes --maxmemory-policy noeviction --lazyfree-lazy-expire yes
    volumes: ["redis:/data"]
  site:
    image: nginx:stable

volumes:
  redis:

# PostgreSQL and RabbitMQ for the demo, reachable from this machine only:
#
#   docker compose up --wait
#   DATABASE_URL=postgresql+psycopg://dostavka:dostavka@127.0.0.1:5432/postgres \
#   BROKER_URL=amqp://dostavka:dostavka@127.0.0.1:5672/%2F make demo
#   docker compose down --volumes
services:
  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: dostavka
      POSTGRES_PASSWORD: dostavka
    ports:
      - "127.0.0.1:5432:5432"
    healthcheck:
      # Over TCP, because the image first runs a temporary server on its Unix socket.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=dostavka"]
      interval: 2s
      retries: 30

  rabbitmq:
    image: rabbitmq:4.0
    environment:
      RABBITMQ_DEFAULT_USER: dostavka
      RABBITMQ_DEFAULT_PASS: dostavka
    ports:
      - "127.0.0.1:5672:5672"
    healthcheck:
      # Not rabbitmq-diagnostics: run early as root, it can leave a cookie that the broker cannot read.
      test: ["CMD", "bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/5672"]
      interval: 2s
      retries: 30

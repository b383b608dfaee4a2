FROM docker.io/library/rust:1.95-slim-bookworm AS build
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install -y --no-install-recommends python3 \
  && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN PCRE2_SYS_STATIC=1 cargo build --locked --release && scripts/packaging/notices >THIRD-PARTY \
  && install -D target/release/leveret /out/leveret \
  && scripts/packaging/link-commands leveret /out

FROM docker.io/library/debian:bookworm-slim
# The user has RabbitMQ's number and, as a second name, its name, so volumes and scripts fit.
RUN groupadd --system --gid 999 leveret \
  && useradd --system --uid 999 --gid leveret --home-dir /var/lib/leveret leveret \
  && groupadd --system --non-unique --gid 999 rabbitmq \
  && useradd --system --non-unique --uid 999 --gid 999 --home-dir /var/lib/rabbitmq rabbitmq \
  && install -d -o 999 -g 999 -m 0700 /var/lib/leveret \
  && install -d -o 999 -g 999 /var/lib/rabbitmq /var/lib/rabbitmq/mnesia /etc/rabbitmq /etc/rabbitmq/conf.d
COPY --from=build /out/ /usr/local/bin/
COPY --from=build /src/LICENSE /src/THIRD-PARTY /usr/share/doc/leveret/
COPY scripts/packaging/container/docker-entrypoint.sh /usr/local/bin/
COPY scripts/packaging/container/leveret.toml /etc/leveret/
COPY scripts/packaging/container/10-defaults.conf /etc/rabbitmq/conf.d/

# The data stays in the volume even if another file is mounted in place of that one.
ENV LEVERET_CONFIG=/etc/leveret/leveret.toml LEVERET_RABBITMQ_DIR=/etc/rabbitmq XDG_DATA_HOME=/var/lib
USER 999:999
VOLUME /var/lib/leveret
EXPOSE 5672 15672
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["rabbitmq-diagnostics", "-q", "check_running"]
ENTRYPOINT ["docker-entrypoint.sh"]
CMD ["rabbitmq-server"]

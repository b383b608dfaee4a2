FROM docker.io/library/rust:1.95-slim-bookworm AS build
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install -y --no-install-recommends python3 \
  && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN PCRE2_SYS_STATIC=1 cargo build --locked --release && scripts/packaging/notices >THIRD-PARTY

FROM docker.io/library/debian:bookworm-slim
RUN groupadd --system --gid 999 leveret \
  && useradd --system --uid 999 --gid leveret --home-dir /var/lib/leveret leveret \
  && install -d -o leveret -g leveret -m 0700 /var/lib/leveret
COPY --from=build /src/target/release/leveret /usr/local/bin/
COPY --from=build /src/LICENSE /src/THIRD-PARTY /usr/share/doc/leveret/
COPY scripts/packaging/container/healthcheck /usr/local/bin/
COPY scripts/packaging/container/leveret.toml /etc/leveret/

# The data stays in the volume even if another file is mounted in place of that one.
ENV LEVERET_CONFIG=/etc/leveret/leveret.toml XDG_DATA_HOME=/var/lib
USER 999:999
VOLUME /var/lib/leveret
EXPOSE 5672 15672
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["healthcheck"]
ENTRYPOINT ["leveret"]
CMD ["serve"]

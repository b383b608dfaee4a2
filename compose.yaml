# RABBITMQ_DEFAULT_PASS=… docker compose up
services:
  leveret:
    build: .
    image: leveret
    pull_policy: build
    restart: unless-stopped
    environment:
      # These seed an empty volume, and change nothing afterwards.
      RABBITMQ_DEFAULT_USER: ${RABBITMQ_DEFAULT_USER:-admin}
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_DEFAULT_PASS:?choose the administrator's password}
    # Without 127.0.0.1, Docker opens them to other machines, past the host's firewall.
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - data:/var/lib/leveret
    read_only: true
    cap_drop: [ALL]
    security_opt:
      - no-new-privileges:true
    ulimits:
      nofile: 524288
    # The broker gives a stalled disk 20 seconds.
    stop_grace_period: 30s

volumes:
  data:

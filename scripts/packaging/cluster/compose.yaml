# Three nodes, with AMQP on ports 5672 to 5674 and the console on 15672 to 15674.
#
#   RABBITMQ_DEFAULT_PASS=… CLUSTER_KEY=$(openssl rand -hex 32) docker compose up
x-node: &node
  image: leveret
  restart: unless-stopped
  environment:
    # These seed a new cluster, and change nothing afterwards.
    RABBITMQ_DEFAULT_USER: ${RABBITMQ_DEFAULT_USER:-admin}
    RABBITMQ_DEFAULT_PASS: ${RABBITMQ_DEFAULT_PASS:?choose the administrator's password}
    # A node has its host's name.
    LEVERET_CLUSTER: a=a:25672,b=b:25672,c=c:25672
    LEVERET_CLUSTER_KEY_FILE: /run/secrets/cluster-key
  secrets: [cluster-key]
  cap_drop: [ALL]
  security_opt:
    - no-new-privileges:true
  ulimits:
    nofile: 524288
  stop_grace_period: 30s

services:
  a:
    <<: *node
    # The others use the image that this one builds.
    build: ../../..
    hostname: a
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["data-a:/var/lib/leveret"]
  b:
    <<: *node
    hostname: b
    ports: ["127.0.0.1:5673:5672", "127.0.0.1:15673:15672"]
    volumes: ["data-b:/var/lib/leveret"]
  c:
    <<: *node
    hostname: c
    ports: ["127.0.0.1:5674:5672", "127.0.0.1:15674:15672"]
    volumes: ["data-c:/var/lib/leveret"]

secrets:
  cluster-key:
    environment: CLUSTER_KEY

volumes:
  data-a:
  data-b:
  data-c:

#!/bin/sh
# Runs leveret if the arguments are its own, as in `check --repair`. Any others are a command, as
# they are for RabbitMQ's image.
set -eu

case ${1:--} in
  -*) exec leveret "$@" ;;
esac
if leveret help "$1" >/dev/null 2>&1; then
  exec leveret "$@"
fi
exec "$@"

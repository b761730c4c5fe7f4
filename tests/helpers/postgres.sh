#!/usr/bin/env bash
# A throwaway PostgreSQL on loopback that asks for a password.
#   postgres.sh start FOLDER   prints its URL; the status is 3 where there is no PostgreSQL
#   postgres.sh stop FOLDER    also removes the folder
set -euo pipefail
verb=$1 folder=$2
PATH=$PATH$(printf ':%s' /usr/lib/postgresql/*/bin)  # Debian keeps the server off PATH
command -v initdb >/dev/null || exit 3

as_owner() {  # the server refuses to run as root
  if ((EUID)); then "$@"; else setpriv --reuid postgres --regid postgres --clear-groups "$@"; fi
}

cd "$folder"
if [[ $verb == stop ]]; then
  [[ ! -e data/postmaster.pid ]] || as_owner pg_ctl -D data -m immediate -s stop
  rm -r "$PWD"
  exit
fi
read -r port password < <(python3 -c '
import secrets, socket
print(socket.create_server(("127.0.0.1", 0)).getsockname()[1], secrets.token_hex())')
echo "$password" >password
((EUID)) || chown -R postgres .
as_owner initdb -D data -U admin --pwfile password --auth scram-sha-256 --no-sync --locale C -E UTF8 >/dev/null
as_owner pg_ctl -D data -l log -s -o "-h 127.0.0.1 -p $port -k '' -F" start >&2
echo "postgresql+psycopg://admin:$password@127.0.0.1:$port/postgres"

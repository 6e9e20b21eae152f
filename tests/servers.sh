# shellcheck shell=bash
# Throwaway database servers on loopback, for tests/run and bench/run. Source it after packages.sh.
# Each start_* takes a name and the server's options, and sets `port`. All are stopped when the script exits.

servers=$(mktemp -d "${TMPDIR:-/tmp}/hubcap-servers-XXXXXX")
chmod 755 "$servers"
declare -A server_ids=()
# PostgreSQL refuses to run as root.
as_owner=()
[ "$(id -u)" != 0 ] || as_owner=(setpriv --reuid postgres --regid postgres --clear-groups)

stop_servers() {
  # They hold nothing worth a clean shutdown. PostgreSQL takes its children with it only on QUIT.
  for entry in "${server_ids[@]}"; do kill -s "${entry%:*}" "${entry#*:}" 2>/dev/null || true; done
  wait
  rm -rf "$servers"
}
trap stop_servers EXIT

# As kill -9, of the server NAME and all its children.
crash() {
  local id=${server_ids[$1]#*:} ids
  kill -STOP "$id"
  ids="$id $(cat /proc/"$id"/task/*/children)"
  # shellcheck disable=SC2086
  kill -KILL $ids 2>/dev/null || true
  wait "$id" 2>/dev/null || true
  for id in $ids; do
    while grep -qs '^State:.[^Z]' "/proc/$id/status"; do sleep 0.01; done
  done
  unset "server_ids[$1]"
}

free_port() {
  while port=$((20000 + RANDOM % 10000)) && (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do :; done
}

# Waits until the command after the server's name succeeds.
await() {
  local deadline=$((SECONDS + 120))
  until "${@:2}" >/dev/null 2>&1; do
    if [ $SECONDS -gt $deadline ]; then
      cat "$servers/$1.log" >&2
      echo "The server $1 did not start." >&2
      exit 1
    fi
    sleep 0.1
  done
}

install_debian_servers() {
  compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null || install_packages postgresql
  [ -x /usr/sbin/mariadbd ] || install_packages mariadb-server
  command -v mariadb >/dev/null || install_packages mariadb-client
  debian_postgres=$(printf '%s\n' /usr/lib/postgresql/*/bin/postgres | sort -V | tail -1)
  debian_postgres=${debian_postgres%/*}
}

# Installs a conda-forge package once, and sets `programs`. Fails, saying so, where it cannot.
install_from_conda() {
  # PostgreSQL runs as another user when we are root, so it cannot live in root's home.
  local prefix
  prefix=/var/tmp/hubcap-$(id -u)/$1
  programs=$prefix/bin
  [ -e "$prefix/.complete" ] && return
  if command -v micromamba >/dev/null && micromamba create -q -y -p "$prefix" -c conda-forge "$2" >/dev/null 2>&1; then
    touch "$prefix/.complete"
  else
    echo "Skipping the tests on $2: micromamba is missing or could not install it." >&2
    return 1
  fi
}

# A private authority, and a certificate from it for the name localhost.
make_certificates() {
  command -v openssl >/dev/null || install_packages openssl
  local request=(openssl req -x509 -newkey rsa:2048 -nodes -days 2)
  "${request[@]}" -subj /CN=authority -keyout "$servers/ca.key" -out "$servers/ca.pem" 2>/dev/null
  "${request[@]}" -subj /CN=localhost -CA "$servers/ca.pem" -CAkey "$servers/ca.key" -addext subjectAltName=DNS:localhost \
    -addext basicConstraints=CA:FALSE -keyout "$servers/server.key" -out "$servers/server.pem" 2>/dev/null
}

make_postgres_folder() {
  mkdir -m 700 "$servers/$1"
  [ "$(id -u)" != 0 ] || chown postgres "$servers/$1"
}

# start_postgres NAME PROGRAMS [OPTION...]. The superuser is postgres; only the role `guarded` needs a password.
start_postgres() {
  local data=$servers/$1
  make_postgres_folder "$1"
  (cd / && "${as_owner[@]}" "$2/initdb" -D "$data" -U postgres -A trust -E UTF8 --locale C.UTF-8 --no-sync) >"$data.log" 2>&1
  sed -i '1i host all guarded 127.0.0.1/32 scram-sha-256' "$data/pg_hba.conf"
  if [ -e "$servers/server.key" ]; then
    install -m 600 -o "$(stat -c %u "$data")" "$servers/server.key" "$data/server.key"
    cp "$servers/server.pem" "$data/server.crt"
    echo 'ssl = on' >>"$data/postgresql.conf"
  fi
  free_port
  resume_postgres "$1" "$2" "$port" "${@:3}"
}

# resume_postgres NAME PROGRAMS PORT [OPTION...], for data that is there.
resume_postgres() {
  local data=$servers/$1
  (cd / && exec "${as_owner[@]}" "$2/postgres" -D "$data" -h 127.0.0.1 -p "$3" -k "$data" "${@:4}") >>"$data.log" 2>&1 &
  server_ids[$1]=QUIT:$!
  await "$1" "$debian_postgres/psql" -X -h 127.0.0.1 -p "$3" -U postgres -c 'SELECT 1'
}

# start_mysql NAME SERVER [OPTION...], where SERVER is mariadbd or mysqld. The account root has no password.
start_mysql() {
  local common=(--no-defaults "--user=${mysql_user:-$(id -un)}" "--datadir=$servers/$1")
  if [[ $2 == *mariadbd ]]; then
    mariadb-install-db "${common[@]}" --auth-root-authentication-method=normal --skip-test-db
  else
    "$2" "${common[@]}" --initialize-insecure
  fi >"$servers/$1.log" 2>&1
  free_port
  resume_mysql "$1" "$2" "$port" "${@:3}"
}

# resume_mysql NAME SERVER PORT [OPTION...], for data that is there.
resume_mysql() {
  local common=(--no-defaults "--user=${mysql_user:-$(id -un)}" "--datadir=$servers/$1") secure=()
  [ ! -e "$servers/server.key" ] || secure=("--ssl-cert=$servers/server.pem" "--ssl-key=$servers/server.key")
  "$2" "${common[@]}" --bind-address=127.0.0.1 "--port=$3" "--socket=$servers/$1/socket" "--pid-file=$servers/$1/pid" \
    --loose-mysqlx=OFF "${secure[@]}" "${@:4}" >>"$servers/$1.log" 2>&1 &
  server_ids[$1]=KILL:$!
  disown
  await "$1" mariadb --no-defaults -h 127.0.0.1 -P "$3" -u root -e 'SELECT 1'
}

install_firebird() {
  [ -x /usr/sbin/firebird ] || install_packages firebird3.0-server
  command -v isql-fb >/dev/null || install_packages firebird3.0-utils
}

# start_firebird NAME [SETTING...]. Databases go in $servers/NAME/data, where empty.fdb is one to copy. It belongs to the
# account shop. SYSDBA and every account but guarded have the password in $ISC_PASSWORD.
start_firebird() {
  local home=$servers/$1 system
  system=$(echo /usr/lib/*/firebird/3.0)
  mkdir -p "$home"/{lock,tmp,data}
  ln -s "$system"/{plugins,firebird.msg,lib} "$home"
  # Character sets do not load through a link.
  cp -rL "$system"/{intl,plugins.conf} "$home"
  : >"$home/databases.conf"
  free_port
  printf '%s\n' "RemoteServicePort = $port" 'RemoteBindAddress = 127.0.0.1' "SecurityDatabase = $home/security.fdb" \
    "DatabaseAccess = Restrict $home" 'ServerMode = Super' "${@:2}" >"$home/firebird.conf"
  export ISC_PASSWORD=throwaway
  local at_home=(env "FIREBIRD=$home" "FIREBIRD_LOCK=$home/lock" "FIREBIRD_TMP=$home/tmp")
  {
    echo "CREATE DATABASE '$home/security.fdb'; COMMIT;"
    printf "CREATE USER %s PASSWORD '$ISC_PASSWORD';\n" SYSDBA shop till replicator
    echo "CREATE USER guarded PASSWORD 'p@ss:w/o#r?d é'; GRANT CREATE DATABASE TO USER shop; COMMIT;"
  } | "${at_home[@]}" isql-fb -q -b -ch UTF8 -user SYSDBA
  echo "CREATE DATABASE '$home/data/empty.fdb' DEFAULT CHARACTER SET UTF8;" | "${at_home[@]}" isql-fb -q -b -user shop
  "${at_home[@]}" /usr/sbin/firebird </dev/null >"$home.log" 2>&1 &
  server_ids[$1]=KILL:$!
  disown
  await "$1" bash -c ": </dev/tcp/127.0.0.1/$port"
}

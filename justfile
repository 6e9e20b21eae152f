# Lists the recipes.
default:
    @just --list

# Builds two shops and a hub to play with.
demo:
    cargo run --release -- demo

# Runs the tests, or those whose name has FILTER.
test *FILTER:
    tests/run {{ if FILTER == "" { "" } else { "--test suite -- " + FILTER } }}

# Runs the simulations for SEEDS seeds, or a range such as 417..418.
simulate SEEDS="10000" ENGINE="sqlite":
    HUBCAP_SEEDS={{ SEEDS }} tests/run --release --test suite -- {{ ENGINE }}::simulated

# Runs the long form of the fault tests, and the hub's failovers.
torture FAULTS="10000" SEED="1":
    tests/failover
    tests/torture {{ FAULTS }} {{ SEED }}

# Fuzzes the session decoder; needs cargo-fuzz.
fuzz SECONDS="600":
    cargo fuzz run --sanitizer none session -- -max_total_time={{ SECONDS }} -rss_limit_mb=2048

# Times hubcap beside its peers; see `just bench --help`.
bench *OPTIONS:
    bench/run {{ OPTIONS }}

# Builds the release archive and the .deb in target/package, and runs the demo from each.
package:
    packaging/linux

# Builds hubcap.exe in target/package, and runs the demo under Wine.
windows:
    packaging/windows

# Formats Rust and Python.
format:
    cargo fmt --all
    bench/python -m ruff format .

# Does all that CI does.
ci:
    bash .ci/run

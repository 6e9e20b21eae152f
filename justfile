# Lists the recipes.
default:
    @just --list

# Builds two shops and a hub to play with.
demo:
    cargo run --release -- demo

# Runs every test, or those whose name has FILTER.
test *FILTER:
    tests/run {{ if FILTER == "" { "" } else { "--test suite -- " + FILTER } }}

# Runs the simulations for SEEDS seeds, or a range such as 417..418.
simulate SEEDS="10000" ENGINE="sqlite":
    HUBCAP_SEEDS={{ SEEDS }} tests/run --release --test suite -- {{ ENGINE }}::simulated

# Times hubcap beside its peers; see `just bench --help`.
bench *OPTIONS:
    bench/run {{ OPTIONS }}

# Formats Rust and Python.
format:
    cargo fmt --all
    bench/python -m ruff format .

# Does all that CI does.
ci:
    bash .ci/run

# Run these through ./dev, which installs what they need.

set positional-arguments

export SANDBOXD_BINARY := env("CARGO_TARGET_DIR", justfile_directory() / "target") / "release/sandboxd"
export PYTHONPATH := justfile_directory() / "sdk-python/src"
# The compiler has crashed on its incremental state, which a lasting cache would keep.
export CARGO_INCREMENTAL := "0"
export PYTHONDONTWRITEBYTECODE := "1"

manifest := quote("--manifest-path=" + env("SANDBOXD_SOURCES", ".") / "Cargo.toml")

# The daemon builds jails, so whatever starts it runs as root.
root := if `id -u` == "0" { "" } else { 'sudo --preserve-env env "PATH=$PATH:/usr/sbin:/sbin" "PYTHONPATH=$PYTHONPATH"' }

[private]
list:
    @just --list --unsorted

# Build the daemon, and print where it is
build:
    cargo build {{ manifest }} --release --locked --package sandboxd
    @echo "$SANDBOXD_BINARY"

# Run a Python program in several sandboxes, through the stock E2B SDK
demo: build
    @{{ root }} python -m devtools.demo

# Run the daemon's command line, such as `./dev sandboxd serve`
sandboxd *arguments:
    @cargo build {{ manifest }} --release --locked --package sandboxd --quiet
    @{{ root }} "$SANDBOXD_BINARY" "$@"

# Run three nodes, PostgreSQL and an S3 store, each node in a network namespace of its own
cluster *arguments: build
    @{{ root }} python -m devtools.cluster "$@"

# Put a .deb, the SDK's wheel, a container image and a Helm chart in dist/
package: build
    @packaging/deb.sh "$SANDBOXD_BINARY" dist
    @cd sdk-python && hatchling build --target wheel --directory ../dist
    @{{ root }} python -m devtools.oci_image dist
    @tar --create --gzip --file dist/sandboxd-chart.tgz --transform 's/^chart/sandboxd/' -C packaging chart

# Run every check
test: lint unit (parallel "--runtime=container" "-mnot slow") (parallel "--runtime=qemu" "-mnot (slow or any_runtime or slow_on_qemu)") (e2e "--runtime=cloud-hypervisor")

# Run those, and the slow ones: more seeds, the rest on QEMU, upgrades, and the package on a server
test-all: test simulate (parallel "--runtime=container" "-mslow") (parallel "--runtime=qemu" "-mslow or any_runtime or slow_on_qemu") (e2e "--runtime=qemu" "--browser-vms" "-ktest_browser") (e2e "tests/slow")

# Tests spend much of their time waiting, so four at once keep two cores busy
[private]
parallel *arguments: build
    {{ root }} python -m pytest --numprocesses=4 --dist=loadfile "$@"

# Check formatting, lints and types
lint:
    cargo fmt --all --check
    cargo clippy {{ manifest }} --workspace --all-targets --locked -- -D warnings
    ruff format --check
    ruff check
    mypy

# Format all code, and write the SDK's reference from its docstrings
fmt:
    cargo fmt --all
    ruff format
    ruff check --fix
    python -m devtools.sdk_reference

# Run the Rust tests
unit:
    python -m devtools.services cargo test {{ manifest }} --workspace --locked

# Run the simulation of sandboxes' lives with these seeds
simulate seeds="200..3200":
    SIMULATION_SEEDS={{ seeds }} cargo test {{ manifest }} --workspace --locked --test simulation

# Run the parsers' fuzz tests on so many inputs each, from a new seed
fuzz cases="20000":
    PROPTEST_CASES={{ cases }} PROPTEST_RNG_SEED=$(date +%s) cargo test {{ manifest }} --workspace --locked --no-fail-fast fuzz_

# Run the end-to-end tests; the arguments go to pytest
e2e *arguments: build
    {{ root }} python -m pytest "$@"

# Measure: `all`, or one that --help lists
bench *arguments:
    @cargo build {{ manifest }} --release --locked --package sandboxd --package sandboxd-fleet
    @{{ root }} python -m bench "$@"

# Use an emulated host that has KVM: `test`, `serve` or `shell`
lab *arguments: build
    @{{ root }} python -m devtools.lab_cli "$@"

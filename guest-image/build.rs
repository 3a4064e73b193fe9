//! Builds the agent as a static program, so that the daemon can carry it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in ["agent", "layer", "protocol", "volume-protocol", "../Cargo.toml", "../Cargo.lock"]
    {
        println!("cargo::rerun-if-changed={input}");
    }
    // OUT_DIR is <target>/<profile>/build/<package>/out. All profiles share one build of the agent.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target_dir = out_dir.ancestors().nth(4).expect("OUT_DIR is nested").join("agent");

    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--locked", "--package", "guest-agent", "--profile", "guest"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        // Flags meant for the host, such as its CPU model, must not reach the guest.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        // Under clippy this is set, and would make every later build start over.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("running cargo");
    assert!(status.success(), "building the guest agent failed");
    let agent = target_dir.join(TARGET).join("guest/guest-agent");
    println!("cargo::rustc-env=GUEST_AGENT={}", agent.display());
}

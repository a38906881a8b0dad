//! Short runs of the chaos runner. `docs/failures.md` has the long ones.

use leancomm_tests::mentions;

fn chaos(arguments: &[&str]) -> String {
    let output =
        std::process::Command::new(env!("CARGO_BIN_EXE_chaos")).args(arguments).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

#[test]
fn no_fault_gives_a_hang_a_wrong_result_or_a_leak() {
    mentions(chaos(&["--cases", "48"]), "SlowLinks: 4 cases");
}

#[test]
fn counters_cross_their_wrap_on_every_transport() {
    for (operations, layout, gpu) in
        [("300000", "aa", "false"), ("5000", "aab", "false"), ("300", "aa", "true")]
    {
        mentions(chaos(&["--soak", operations, "--layout", layout, "--gpu", gpu]), "passed");
    }
}

//! Each fault of Redis, under steady load and with the default timeout.

use tidegate_testkit::{DRILL_LIMIT, DRILL_NODES, Fault, drill};

use crate::measure;

pub(crate) fn run() {
    measure::unpin_this_thread();
    println!(
        "\n### {DRILL_NODES} nodes through faults of Redis, with a limit of {DRILL_LIMIT} and a timeout of 100 ms\n"
    );
    println!(
        "| fault | slowest decision, ms | most admitted | bound | exact again after, ms |\n|{}",
        " --- |".repeat(5)
    );
    for fault in Fault::ALL {
        let result = drill(fault, "100ms");
        let (slowest, recovery, bound) = (
            result.slowest.as_millis(),
            result.recovery.as_millis(),
            fault.bound(DRILL_LIMIT, DRILL_NODES),
        );
        println!("| {fault:?} | {slowest} | {} | {bound} | {recovery} |", result.admitted.1);
    }
}

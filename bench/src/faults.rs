//! Each fault of Redis, under steady load and with the default timeout.

use tidegate_testkit::{DRILL_LIMIT, DRILL_NODES, Fault, drill, drill_bound};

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
        let (slowest, recovery, bound) =
            (result.slowest.as_millis(), result.recovery.as_millis(), drill_bound(fault));
        println!("| {} | {slowest} | {} | {bound} | {recovery} |", label(fault), result.admitted.1);
    }
    crate::short_pauses::run();
}

fn label(fault: Fault) -> &'static str {
    match fault {
        Fault::Kill => "killed, back with its data",
        Fault::Freeze => "frozen",
        Fault::RestartEmpty => "killed, back empty",
        Fault::PacketLoss => "silent packet loss",
        Fault::SentinelFailover => "Sentinel, primary killed",
        Fault::SentinelDemotion => "Sentinel, primary demoted",
        Fault::ClusterFailover => "Cluster, primary killed",
        Fault::ClusterDemotion => "Cluster, primary demoted",
        Fault::Resharding => "resharding",
        Fault::Full => "full memory",
        Fault::ScriptFlush => "`SCRIPT FLUSH`",
    }
}

//! Every fault of Redis, on real processes: limits bind throughout, and recovery needs no help.

use tidegate_testkit::{DRILL_LIMIT, Fault, drill, drill_bound};

macro_rules! drills {
    ($($test:ident: $fault:ident),* $(,)?) => {$(
        #[test]
        fn $test() {
            // Long enough that a busy test machine is not taken for an outage.
            let result = drill(Fault::$fault, "1s");
            let (least, most) = result.admitted;
            assert!(DRILL_LIMIT <= least && most <= drill_bound(Fault::$fault), "{result:?}");
        }
    )*};
}

drills! {
    a_kill: Kill,
    a_freeze: Freeze,
    an_empty_restart: RestartEmpty,
    silent_packet_loss: PacketLoss,
    a_sentinel_failover: SentinelFailover,
    a_demotion_by_a_sentinel: SentinelDemotion,
    a_cluster_failover: ClusterFailover,
    a_demotion_in_a_cluster: ClusterDemotion,
    resharding: Resharding,
    full_memory: Full,
    a_script_flush: ScriptFlush,
}

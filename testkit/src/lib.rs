//! Real servers on free loopback ports, for the tests and the benchmark. Each ends when dropped.

mod attack;
mod drill;
mod faults;
mod fuzz;
pub mod http2;
mod nginx;
mod process;
mod redis;
mod relay;
mod topology;

pub use attack::{Attack, Siege, connect_from};
pub use drill::{DRILL_LIMIT, DRILL_NODES, Drill, drill, drill_bound};
pub use faults::Fault;
pub use fuzz::{fuzz, mutants};
pub use nginx::Nginx;
pub use process::{Process, eventually, free_port};
pub use redis::{Redis, store_table};
pub use relay::Relay;
pub use topology::{Cluster, Sentinel};

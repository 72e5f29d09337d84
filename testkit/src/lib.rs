//! Real servers on free loopback ports, for the tests and the benchmark. Each ends when dropped.

mod nginx;
mod process;
mod redis;

pub use nginx::Nginx;
pub use process::{Process, eventually, free_port};
pub use redis::Redis;

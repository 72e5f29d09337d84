//! What a node measures: its decisions, the keys behind its refusals, and its load.

mod heartbeat;
pub(crate) mod history;
mod recorder;
pub(crate) mod references;
mod traffic;
mod view;

pub(crate) use heartbeat::{BEAT, Heartbeat, measured_signals};
pub use heartbeat::{Node, UpstreamCall};
pub use recorder::{Latencies, Totals};
pub(crate) use recorder::{Measurement, Recorder};
pub(crate) use traffic::Traffic;
pub(crate) use view::PeriodFrames;
pub use view::{ClientCount, Period, Series, TrafficView};

//! Envoy's rate limit service, beside a tonic service that does nothing.
//!
//! The load is HTTP/2 frames that are made beforehand: a real client would be the slower side.

use std::collections::HashMap;
use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Instant;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitService, RateLimitServiceServer, SERVICE_NAME,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use prost::Message;
use tidegate_testkit::Process;

use crate::measure::{self, OTHER_CORE, ROUND, Sample};

/// The argument that makes this program the baseline.
pub(crate) const IDLE_SERVER: &str = "idle-grpc-server";
const IN_FLIGHT: usize = 64;
const CLIENTS: u32 = 50_000;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
/// How a reply starts, after gRPC's five bytes, if its `overall_code` is OK.
const OK: [u8; 2] = [8, 1];

struct Idle;

#[tonic::async_trait]
impl RateLimitService for Idle {
    async fn should_rate_limit(
        &self,
        _: tonic::Request<RateLimitRequest>,
    ) -> Result<tonic::Response<RateLimitResponse>, tonic::Status> {
        let mut response = RateLimitResponse::default();
        response.overall_code = 1;
        Ok(response.into())
    }
}

pub(crate) fn serve_idly(port: u16) {
    let serving = async || {
        tonic::transport::Server::builder()
            .serve(([127, 0, 0, 1], port).into(), RateLimitServiceServer::new(Idle))
            .await
    };
    measure::block_on(serving()).unwrap();
}

pub(crate) fn run() {
    let redis = crate::redis::start();
    let (idle, idle_port) = Process::serve(|port| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([IDLE_SERVER, &port.to_string()]);
        command
    });
    let stores = [
        ("memory", String::new()),
        ("Redis", format!("store = {{ url = '{}', prefix = 'bench' }}", redis.url())),
    ];
    let gates =
        stores.map(|(name, store)| (name, crate::program::gate(&format!("{store}\n[envoy]"))));
    measure::pin_this_thread(OTHER_CORE);
    measure::heading(
        "Envoy's service, beside a tonic service that does nothing",
        &["CPU µs", "p50 µs", "p99 µs"],
    );
    for (name, (gate, port, _folder)) in &gates {
        measure::compare(name, || round(gate, *port), || round(&idle, idle_port));
    }
}

fn round(server: &Process, port: u16) -> Sample {
    let calls: Vec<Vec<u8>> = (0..CLIENTS).map(call).collect();
    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut input = BufReader::with_capacity(1 << 16, socket.try_clone().unwrap());
    let mut output = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    frame(&mut output, SETTINGS, 0, 0, &[]);
    frame(&mut output, WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());

    let (first_head, later_head) = heads();
    let (mut open, mut latencies, mut sent, mut payload) =
        (HashMap::new(), Vec::new(), 0, Vec::new());
    let (cpu, started) = (measure::cpu_micros(server.0.id()), Instant::now());
    while started.elapsed() < ROUND {
        while input.buffer().is_empty() && open.len() < IN_FLIGHT {
            frame(
                &mut output,
                HEADERS,
                END_HEADERS,
                2 * sent + 1,
                if sent == 0 { &first_head } else { &later_head },
            );
            frame(&mut output, DATA, END_STREAM, 2 * sent + 1, &calls[(sent % CLIENTS) as usize]);
            open.insert(2 * sent + 1, Instant::now());
            sent += 1;
        }
        socket.write_all(&std::mem::take(&mut output)).unwrap();

        let mut head = [0; 9];
        input.read_exact(&mut head).unwrap();
        let [a, b, c, kind, flags, stream @ ..] = head;
        payload.resize(u32::from_be_bytes([0, a, b, c]) as usize, 0);
        input.read_exact(&mut payload).unwrap();
        match (kind, flags & END_STREAM) {
            (SETTINGS, 0) => frame(&mut output, SETTINGS, 1, 0, &[]),
            (DATA, _) => assert_eq!(payload[5..7], OK),
            (HEADERS, END_STREAM) => {
                latencies.push(open.remove(&u32::from_be_bytes(stream)).unwrap().elapsed())
            }
            _ => {}
        }
    }
    let (cpu, count) = (measure::cpu_micros(server.0.id()) - cpu, latencies.len());
    let [p50, p99] = measure::percentiles(latencies);
    Sample {
        per_second: count as f64 / started.elapsed().as_secs_f64(),
        details: vec![cpu / count as f64, p50, p99],
    }
}

fn call(client: u32) -> Vec<u8> {
    let mut request = RateLimitRequest::default();
    request.domain = "bench".into();
    request.hits_addend = 1;
    let entry = request
        .descriptors
        .push_mut(RateLimitDescriptor::default())
        .entries
        .push_mut(Entry::default());
    entry.key = "remote_address".into();
    entry.value = Ipv4Addr::from_bits(0xc612_0000 + client).to_string();
    let message = request.encode_to_vec();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat()
}

/// In HPACK: the first request's headers, which join the server's table, and a later one's.
fn heads() -> (Vec<u8>, Vec<u8>) {
    let literal = |name_index: u8, value: &str| {
        [&[0x40 | name_index, value.len() as u8], value.as_bytes()].concat()
    };
    let post_over_http = vec![0x83, 0x86];
    let first = [
        post_over_http.clone(),
        literal(1, "gate"),
        literal(4, &format!("/{SERVICE_NAME}/ShouldRateLimit")),
        literal(31, "application/grpc"),
    ];
    (first.concat(), [post_over_http, vec![0x80 | 64, 0x80 | 63, 0x80 | 62]].concat())
}

fn frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    output.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    output.extend([kind, flags]);
    output.extend(stream.to_be_bytes());
    output.extend(payload);
}

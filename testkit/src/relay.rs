//! A TCP relay that can delay bytes, change them, or lose them in silence.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// It stands before a loopback port. A connection that has lost bytes stays open, and stays dead.
pub struct Relay {
    /// Its own port.
    pub port: u16,
    /// Whether requests, and whether replies, are being lost.
    losing: Arc<[AtomicBool; 2]>,
    over: Arc<AtomicBool>,
}

impl Relay {
    /// Starts one.
    pub fn before(target: u16) -> Self {
        Self::delaying(target, Duration::ZERO)
    }

    /// Starts one that holds bytes back this long each way.
    pub fn delaying(target: u16, delay: Duration) -> Self {
        Self::start(target, delay, |_| {})
    }

    /// Starts one that lets `edit` change each piece of a request, as it is read.
    pub fn editing(target: u16, edit: fn(&mut [u8])) -> Self {
        Self::start(target, Duration::ZERO, edit)
    }

    fn start(target: u16, delay: Duration, edit_request: fn(&mut [u8])) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            losing: Arc::default(),
            over: Arc::default(),
        };
        let (losing, over) = (relay.losing.clone(), relay.over.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !over.load(SeqCst)) {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                for (way, (from, to)) in
                    [(&client, &server), (&server, &client)].into_iter().enumerate()
                {
                    let (from, to, losing) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), losing.clone());
                    let edit = if way == 0 { edit_request } else { |_: &mut [u8]| {} };
                    thread::spawn(move || pass(from, to, &losing[way], delay, edit));
                }
            }
        });
        relay
    }

    /// Says what is lost from now on.
    pub fn lose(&self, requests: bool, replies: bool) {
        self.losing[0].store(requests, SeqCst);
        self.losing[1].store(replies, SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.over.store(true, SeqCst);
        // It only has to wake the thread.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn pass(
    mut from: TcpStream,
    mut to: TcpStream,
    losing: &AtomicBool,
    delay: Duration,
    edit: fn(&mut [u8]),
) {
    let (arrivals, in_transit) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 16_384];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && arrivals.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    let mut dead = to.set_nodelay(true).is_err();
    for (due, mut bytes) in in_transit {
        edit(&mut bytes);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        dead = dead || losing.load(SeqCst) || to.write_all(&bytes).is_err();
    }
    // The other end may have closed already.
    let _ = to.shutdown(Shutdown::Both);
}

//! Real proxies, with the configurations under `examples/`.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use tidegate_testkit::{Nginx, Process, free_port};

use crate::client::{get, until};
use crate::gate::{Gate, folder};

pub(crate) const LISTENERS: &str = "api.listen = 0\nenvoy.listen = 0\nadmin.listen = 0\n";

pub(crate) struct Front {
    pub address: SocketAddr,
    _server: Box<dyn Send>,
    _folder: TempDir,
}

pub(crate) fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name)
}

/// The text of a shipped file, with each usual port replaced by the one that a test has.
pub(crate) fn shipped(name: &str, ports: &[(u16, u16)]) -> String {
    let text = fs::read_to_string(example(name)).unwrap();
    // In two steps, since a real port may contain the digits of a usual one.
    let marked = ports
        .iter()
        .fold(text, |text, (usual, _)| text.replace(&usual.to_string(), &format!("<{usual}>")));
    ports
        .iter()
        .fold(marked, |text, (usual, real)| text.replace(&format!("<{usual}>"), &real.to_string()))
}

impl Front {
    pub(crate) fn start(program: &str, gate: &Gate, site: SocketAddr) -> Self {
        Self::edited(program, gate, site, |config| config)
    }

    /// Apart from the `edit`, only the addresses differ from the shipped file.
    pub(crate) fn edited(
        program: &str,
        gate: &Gate,
        site: SocketAddr,
        edit: impl Fn(String) -> String,
    ) -> Self {
        Self::with_flags(program, gate, site, &[], edit)
    }

    /// Starts one like `edited`, with more arguments for any program but nginx.
    pub(crate) fn with_flags(
        program: &str,
        gate: &Gate,
        site: SocketAddr,
        flags: &[&str],
        edit: impl Fn(String) -> String,
    ) -> Self {
        let (port, folder) = (free_port(), folder(&[]));
        let (file, own, on_loopback) = match program {
            "nginx" => ("tidegate.conf", "listen 8080", format!("listen 127.0.0.1:{port}")),
            "caddy" => ("Caddyfile", ":8080 {", format!(":{port} {{\nbind 127.0.0.1")),
            "traefik" => ("tidegate.yml", ":8080", String::new()),
            _ => (
                "envoy.yaml",
                "0.0.0.0, port_value: 8080",
                format!("127.0.0.1, port_value: {port}"),
            ),
        };
        let ports = [
            (3000, site.port()),
            (8081, gate.api().port()),
            (8083, gate.listener("envoy").port()),
            (8084, free_port()),
        ];
        let config = shipped(&format!("{program}/{file}"), &ports);
        let config = edit(config.replace(own, &on_loopback));
        let address = ([127, 0, 0, 1], port).into();

        let (arguments, config) = match program {
            "nginx" => return Self::nginx(address, &config),
            "caddy" => (
                "run --adapter caddyfile --config Caddyfile".into(),
                format!("{{\nadmin off\n}}\n{config}"),
            ),
            "traefik" => (
                format!(
                    "--global.checknewversion=false --entrypoints.web.address={address} --providers.file.filename={file}"
                ),
                config,
            ),
            _ => ("-c envoy.yaml --concurrency 1 --disable-hot-restart".into(), config),
        };
        fs::write(folder.path().join(file), config).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(program);
        command
            .args(arguments.split(' '))
            .args(flags)
            .current_dir(&folder)
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        command.envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, folder.path())));
        let mut process = Process::spawn(&mut command);
        assert!(
            process.wait_for_port(port),
            "{}",
            fs::read_to_string(folder.path().join("log")).unwrap()
        );
        Self { address, _server: Box::new(process), _folder: folder }
    }

    /// Starts nginx in front of a gate that is the site's proxy.
    pub(crate) fn chained(gate: &Gate) -> Self {
        let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
        let config = shipped("nginx/chain.conf", &[(8000, gate.proxy().port())]);
        Self::nginx(address, &config.replace("listen 8080", &format!("listen {address}")))
    }

    fn nginx(address: SocketAddr, config: &str) -> Self {
        let params = shipped("nginx/tidegate_params", &[]);
        let server = Nginx::with_files(config, "", &[("tidegate_params", &params)]);
        Self { address, _server: Box::new(server), _folder: folder(&[]) }
    }

    /// Waits until `/free` is served. Traefik listens before it has read its routes.
    pub(crate) async fn ready(self) -> Self {
        let address = self.address;
        until("the route is there", async || get(address, "/free").await.status == 200).await;
        self
    }
}

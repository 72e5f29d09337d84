//! Real proxies, with the configurations under `examples/`.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use tidegate_testkit::{Nginx, Process, free_port};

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
        let ports = [(3000, site), (8081, gate.api()), (8083, gate.listener("envoy"))];
        let shipped = fs::read_to_string(example(program).join(file)).unwrap();
        let marked = ports.iter().fold(shipped, |config, (usual, _)| {
            config.replace(&usual.to_string(), &format!("<{usual}>"))
        });
        let config = ports.iter().fold(marked, |config, (usual, real)| {
            config.replace(&format!("<{usual}>"), &real.port().to_string())
        });
        let config = edit(config.replace(own, &on_loopback));
        let address = ([127, 0, 0, 1], port).into();

        let (arguments, config) = match program {
            "nginx" => {
                return Self {
                    address,
                    _server: Box::new(Nginx::start(&config, "")),
                    _folder: folder,
                };
            }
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
}

//! HAProxy and Traefik, each limiting by address in front of a site.

use std::process::{Command, Stdio};

use tempfile::TempDir;
use tidegate_testkit::Process;

pub(crate) fn haproxy(upstream: &str) -> (Process, u16, TempDir) {
    serve("haproxy", "haproxy.cfg", |port| {
        let config = format!(
            "global
               nbthread 1
             defaults
               mode http
               timeout client 30s
               timeout server 30s
               timeout connect 5s
               http-reuse always
             listen site
               bind 127.0.0.1:{port}
               stick-table type ip size 1m expire 1m store http_req_rate(1m)
               http-request track-sc0 req.hdr_ip(x-forwarded-for)
               http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt 100000 }}
               option forwardfor
               http-request set-header X-Real-IP %[req.hdr_ip(x-forwarded-for)]
               http-request set-header X-Forwarded-Proto http
               http-request set-header X-Forwarded-Host %[req.hdr(host)]
               server site {upstream}\n"
        );
        (config, vec!["-db".into(), "-f".into(), "haproxy.cfg".into()])
    })
}

pub(crate) fn traefik(upstream: &str, redis_port: u16) -> (Process, u16, TempDir) {
    let routes = format!(
        "[http]
         routers.site = {{ rule = 'PathPrefix(`/`)', service = 'site', middlewares = ['limit'] }}
         services.site.loadBalancer.servers = [{{ url = 'http://{upstream}' }}]
         [http.middlewares.limit.rateLimit]
         average = 100000
         burst = 100000
         period = '1m'
         sourceCriterion.ipStrategy.depth = 1
         redis = {{ endpoints = ['127.0.0.1:{redis_port}'], poolSize = 64 }}"
    );
    serve("traefik", "routes.toml", |port| {
        let arguments = [
            &format!("--entryPoints.web.address=127.0.0.1:{port}"),
            "--entryPoints.web.forwardedHeaders.trustedIPs=127.0.0.1",
            "--providers.file.filename=routes.toml",
            "--global.checkNewVersion=false",
        ];
        (routes.clone(), arguments.map(String::from).into())
    })
}

/// `setup` gives the file's text and the arguments for a port.
fn serve(
    program: &str,
    file: &str,
    setup: impl Fn(u16) -> (String, Vec<String>),
) -> (Process, u16, TempDir) {
    let folder = TempDir::new().unwrap();
    let (process, port) = Process::serve(|port| {
        let (config, arguments) = setup(port);
        std::fs::write(folder.path().join(file), config).unwrap();
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&folder).stdout(Stdio::null());
        command
    });
    (process, port, folder)
}

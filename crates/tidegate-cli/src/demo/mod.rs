//! `tidegate demo`: a small site behind a real gate.

mod client;
mod edge;
mod login;
mod players;
mod site;

use std::net::Ipv4Addr;

use anyhow::Context;
use clap::Args;
use tidegate_server::admin::dashboard_link;
use tidegate_server::config::Listen;
use tidegate_server::{Listener, RunningGate, StartOptions, random_token};

use crate::flag_policy::{DEFAULT_LISTEN, proxy_policy};
use crate::logging;
use crate::output::print_line;
use site::Site;

#[derive(Args)]
pub(crate) struct Demo {
    /// Play made-up visitors, a scraper and a password guesser against the gate
    #[arg(long)]
    pub play: bool,
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    listen: String,
    /// Where to count: memory, or a URL such as redis://127.0.0.1:6379
    #[arg(long, value_name = "URL", default_value = "memory")]
    store: String,
    /// With Redis: starts every key; demos with the same prefix share their counts
    #[arg(long, value_name = "NAME", default_value = "tidegate-demo")]
    prefix: String,
}

impl Demo {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let site = Listener::bind(Listen((Ipv4Addr::LOCALHOST, 0).into()))?;
        let upstream = format!("http://{}", site.address());
        let token = random_token();
        let rest =
            format!("admin = {{ listen = 0, token = '{token}' }}\n{}", include_str!("rules.toml"));
        let config = proxy_policy(&self.listen, &upstream, &self.store, &self.prefix, &rest)?;
        let options = StartOptions { policy_file: None, lost_log_lines: logging::lost_lines };
        let running = RunningGate::start(config.clone(), options)
            .await
            .context("the demo cannot start (--listen picks another port)")?;
        let gate = running.proxy_address().context("the demo has its listeners")?;
        let admin = running.admin_address().context("the demo has its listeners")?;
        running.serve_site(site, Site::new(&config.policy, gate)?);
        if self.play {
            players::start(&running)?;
        }
        let link = dashboard_link(&format!("http://{admin}"), &token);
        let hint = if self.play {
            "A scraper is at work: find it, and ban it."
        } else {
            "With --play, made-up clients bring it to life."
        };
        let program = std::env::args().next().unwrap_or("tidegate".into());
        print_line(format!(
            "\nThe demo is running. Ctrl-C stops it.\n\n  \
             http://{gate}/?user=alice   visit four times in a minute\n  \
             http://{gate}/edge          see why the algorithm matters\n  \
             http://{gate}/login         guess a password, and get banned\n\n\
             The dashboard. {hint}\n\n  \
             {link}\n\n\
             Or be the operator in another terminal:\n\n  \
             export TIDEGATE_ADMIN_URL=http://{admin} TIDEGATE_ADMIN_TOKEN={token}\n  \
             {program} ban list\n  \
             {program} ban remove 127.0.0.1\n"
        ))?;
        Ok(running.until_stopped().await?)
    }
}

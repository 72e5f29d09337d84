//! The operator's commands, which call the admin API.

use std::net::IpAddr;
use std::process::ExitCode;

use clap::{Args, Subcommand};
use tidegate::{AuditEntry, BanEntry, Forgiveness, Page, Trail, Usage};
use tidegate_server::admin::messages::{
    AddBans, ClientQuery, Counter, Forgive, ListQuery, Status, SubjectQuery,
};

use super::flags::{PageFlags, ReasonFlag};
use super::policy_file::PolicyFile;
use super::remote::{AdminClient, AdminFlags};
use super::{tune, wording};

#[derive(Subcommand)]
pub(super) enum Operate {
    /// Start, lift and list bans
    #[command(after_help = "\
A SUBJECT is 203.0.113.7, 203.0.113.0/24, or a key such as query.user=alice.

Examples:
  tidegate ban add 203.0.113.0/24 --for 2h --reason scraping
  tidegate ban remove form.email=alice@example.org")]
    Ban {
        #[command(subcommand)]
        command: Ban,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Override a rule's count, for one key or for all
    #[command(after_help = "\
Examples:
  tidegate limit set api 50% --for 1h
  tidegate limit set api 5000 --key acme
  tidegate limit unset api --key acme")]
    Limit {
        #[command(subcommand)]
        command: tune::Limit,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Attach attributes, such as a plan, to keys and addresses
    #[command(after_help = "\
Example:
  tidegate attr set header.x-api-key=k1 customer=acme plan=pro")]
    Attr {
        #[command(subcommand)]
        command: tune::Attr,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Tell the fleet numbers that `when` can test
    #[command(after_help = "\
Example:
  tidegate signal set load 0.93 --for 5m")]
    Signal {
        #[command(subcommand)]
        command: tune::Signal,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Show how much of a rule's limit a key has used
    #[command(after_help = "\
Example:
  tidegate usage per-address --key 203.0.113.7")]
    Usage {
        #[command(flatten)]
        counter: CounterFlags,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Clear what a key has used under a rule
    #[command(after_help = "\
Example:
  tidegate reset per-address --key 203.0.113.7")]
    Reset {
        #[command(flatten)]
        counter: CounterFlags,
        #[command(flatten)]
        why: ReasonFlag,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Show all that blocks a client, under any rule
    #[command(after_help = "\
Examples:
  tidegate why 7K2M-Q9XD
  tidegate why form.email=alice@example.org")]
    Why {
        /// The code on a refusal, an address, or a key such as query.user=alice
        #[arg(value_name = "REF|SUBJECT")]
        client: String,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Lift a client's bans and throttles, and clear the counts that block it, apart from quotas; exit 1 if it stays blocked
    #[command(after_help = "\
Example:
  tidegate forgive 7K2M-Q9XD --reason 'forgot her password'")]
    Forgive {
        /// The code on a refusal, an address, or a key such as query.user=alice
        #[arg(value_name = "REF|SUBJECT")]
        client: String,
        /// Also give back the quotas of a day or more that it has used up
        #[arg(long)]
        quotas: bool,
        #[command(flatten)]
        why: ReasonFlag,
        #[command(flatten)]
        remote: AdminFlags,
    },
    /// Print a link that signs in to the dashboard
    Dashboard(AdminFlags),
    /// Show the gate's health; exit 1 if it cannot use its store
    Status(AdminFlags),
    /// Show who changed what, newest first
    #[command(after_help = "\
Example:
  tidegate audit --search 203.0.113.7")]
    Audit {
        /// Show the bans that rules started, instead of what operators did
        #[arg(long)]
        rules: bool,
        #[command(flatten)]
        page: PageFlags,
        #[command(flatten)]
        remote: AdminFlags,
    },
}

#[derive(Subcommand)]
pub(super) enum Ban {
    /// Ban subjects from everything
    Add {
        #[arg(required = true, value_name = "SUBJECT")]
        subjects: Vec<String>,
        /// For how long, such as 30m [default: with no end]
        #[arg(long = "for", value_name = "TIME")]
        length: Option<String>,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// Lift the bans on a subject, and clear the counts that led to them
    Remove {
        /// A subject, or the id of a ban
        subject: String,
        #[command(flatten)]
        why: ReasonFlag,
    },
    /// List the active bans, newest first
    List(PageFlags),
}

#[derive(Args)]
pub(super) struct CounterFlags {
    /// The rule's name
    rule: String,
    /// The key's value; once for each part
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    key: Vec<String>,
    /// The address that stands in for a missing part
    #[arg(long, value_name = "ADDRESS")]
    ip: Option<IpAddr>,
}

impl Operate {
    pub(super) async fn run(self, file: &PolicyFile) -> anyhow::Result<ExitCode> {
        match self {
            Self::Ban { command, remote } => command.run(&remote.connect(file)?).await?,
            Self::Limit { command, remote } => command.run(&remote.connect(file)?).await?,
            Self::Attr { command, remote } => command.run(&remote.connect(file)?).await?,
            Self::Signal { command, remote } => command.run(&remote.connect(file)?).await?,
            Self::Usage { counter, remote } => {
                counter.run(&remote.connect(file)?, "/v1/usage", String::new()).await?
            }
            Self::Reset { counter, why, remote } => {
                counter.run(&remote.connect(file)?, "/v1/reset", why.reason).await?
            }
            Self::Why { client, remote } => {
                let remote = remote.connect(file)?;
                remote.print_reply(
                    &remote.post("/v1/why", &ClientQuery { client, reason: String::new() }).await?,
                    wording::findings,
                )?;
            }
            Self::Forgive { client, quotas, why, remote } => {
                let remote = remote.connect(file)?;
                let forgiven: Forgiveness = remote
                    .post("/v1/forgive", &Forgive { client, quotas, reason: why.reason })
                    .await?;
                remote.print_reply(&forgiven, wording::forgiveness)?;
                return Ok(u8::from(forgiven.now.blocked).into());
            }
            Self::Dashboard(remote) => {
                let remote = remote.connect(file)?;
                remote.print_reply(&remote.dashboard_link(), |link| vec![link.clone()])?;
            }
            Self::Status(remote) => {
                let remote = remote.connect(file)?;
                let status: Status = remote.get("/v1/status").await?;
                remote.print_reply(&status, wording::status)?;
                return Ok(u8::from(status.outage.is_some()).into());
            }
            Self::Audit { rules, page, remote } => {
                let remote = remote.connect(file)?;
                let page: Page<AuditEntry> = remote
                    .list(
                        "/v1/audit",
                        &ListQuery {
                            trail: if rules { Trail::Rules } else { Trail::Operators },
                            ..page.into()
                        },
                    )
                    .await?;
                remote.print_reply(&page, |page| {
                    wording::page(page, "Nothing has been changed.", |entry| {
                        vec![wording::change(entry)]
                    })
                })?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Ban {
    async fn run(self, remote: &AdminClient) -> anyhow::Result<()> {
        let is_removal = matches!(self, Self::Remove { .. });
        let page: Page<BanEntry> = match self {
            Self::Add { subjects, length, why } => {
                remote.post("/v1/bans", &AddBans { subjects, length, reason: why.reason }).await
            }
            Self::Remove { subject, why } => {
                remote
                    .post(
                        "/v1/bans/remove",
                        &SubjectQuery { subject, names: Vec::new(), reason: why.reason },
                    )
                    .await
            }
            Self::List(page) => remote.list("/v1/bans", &page.into()).await,
        }?;
        remote.print_reply(&page, |page| {
            wording::page(
                page,
                "Nobody is banned.",
                if is_removal { wording::lifted } else { wording::ban },
            )
        })
    }
}

impl CounterFlags {
    async fn run(self, remote: &AdminClient, path: &str, reason: String) -> anyhow::Result<()> {
        let usage: Usage = remote
            .post(path, &Counter { rule: self.rule, key: self.key, ip: self.ip, reason })
            .await?;
        remote.print_reply(&usage, wording::usage)
    }
}

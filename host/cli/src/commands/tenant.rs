//! `fthost tenant`: adds, arguments and removes a server's tenants, directly in its database.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use fthost_server::api::{Account, Caps};
use fthost_server::{Layout, Store, Tenant};
use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::json;

use crate::display::{table, to_stderr, to_stdout};
use crate::flags::Flags;

/// The caps of a new tenant. Memory has no default, since `add` requires `--memory`.
const DEFAULT_CAPS: Caps = Caps {
    memory_bytes: 0,
    devices: 1,
    running: 4,
    queued: 200,
    hours: 72.0,
    disk_bytes: 100 << 30,
    sees_names: false,
};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// The server's folder. The server may be running
    #[arg(long, global = true, value_name = "DIR")]
    state: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Action {
    /// Add a tenant, with --memory as its cap on each device, and print its token
    #[command(after_help = "Example: fthost tenant add vision --state /var/lib/fthost --memory 40GiB --devices 2")]
    Add(CapArguments),
    /// Show the tenants and their caps
    #[command(after_help = "Example: fthost tenant list --state /var/lib/fthost")]
    List,
    /// Change a tenant's caps; jobs that are running keep theirs
    #[command(after_help = "Example: fthost tenant set vision --state /var/lib/fthost --hours 12")]
    Set(CapArguments),
    /// End a tenant's access and cancel its jobs; its files stay on the disk
    #[command(after_help = "Example: fthost tenant remove vision --state /var/lib/fthost")]
    Remove {
        /// The tenant's name
        name: String,
    },
    /// Print a new token, and end the old one
    #[command(after_help = "Example: fthost tenant rotate vision --state /var/lib/fthost")]
    Rotate {
        /// The tenant's name
        name: String,
    },
}

#[derive(Args)]
struct CapArguments {
    /// The tenant's name
    name: String,
    /// Devices in use at once [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..=1024))]
    devices: Option<u64>,
    /// Jobs running at once; 0 holds its queue [default: 4]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(..=1024))]
    running: Option<u64>,
    /// Jobs in the queue [default: 200]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(..=1000))]
    queued: Option<u64>,
    /// Hours for each job [default: 72]
    #[arg(long, value_parser = parse_hours)]
    hours: Option<f64>,
    /// The disk quota for its files, and its jobs' uploads, logs and results [default: 100GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Bytes>,
    /// Whether it sees each other tenant's memory by name [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    sees_names: Option<bool>,
}

fn parse_hours(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|hours| *hours > 0.0 && *hours <= 1e6)
        .ok_or("expected a number above 0, and at most a million")
}

impl CapArguments {
    /// Returns `caps` with each cap that the command line gives replaced.
    fn apply(&self, caps: Caps, memory: Option<Bytes>) -> Caps {
        Caps {
            memory_bytes: memory.map_or(caps.memory_bytes, |bytes| bytes.0),
            devices: self.devices.unwrap_or(caps.devices),
            running: self.running.unwrap_or(caps.running),
            queued: self.queued.unwrap_or(caps.queued),
            hours: self.hours.unwrap_or(caps.hours),
            disk_bytes: self.disk.map_or(caps.disk_bytes, |bytes| bytes.0),
            sees_names: self.sees_names.unwrap_or(caps.sees_names),
        }
    }
}

fn check_new_tenant(name: &str, memory: Option<Bytes>) -> Result<()> {
    let is_valid_name = (1..=64).contains(&name.chars().count())
        && name.chars().all(|letter| letter.is_alphanumeric() || "-_.@".contains(letter));
    if !is_valid_name {
        let message = format!("{name:?}: cannot name a tenant; expected 1 to 64 letters, digits and -_.@");
        return Err(Error::invalid(Reason::Usage, message));
    }
    if memory.is_none() {
        let message = "--memory is missing: the tenant's cap on each device, such as 24GiB";
        return Err(Error::invalid(Reason::Usage, message));
    }
    Ok(())
}

pub fn execute(Arguments { action, state }: Arguments, flags: &Flags) -> Result<()> {
    let state = state.ok_or_else(|| Error::invalid(Reason::Usage, "--state is missing: the server's folder"))?;
    let layout = match &action {
        Action::Add(arguments) => {
            check_new_tenant(&arguments.name, flags.memory)?;
            Layout::create(&state)?
        }
        _ => Layout::existing(&state)?,
    };
    let store = Store::open(&layout.database())?;
    let find = |name: &str| {
        let found = store.tenants()?.into_iter().find(|tenant| tenant.name == name);
        found.ok_or_else(|| {
            Error::invalid(Reason::NotFound, format!("there is no tenant {name:?}; `fthost tenant list` shows them"))
        })
    };
    let show_token = |token: String| to_stdout(&if flags.json { json!({ "token": token }).to_string() } else { token });
    match action {
        Action::Add(arguments) => {
            show_token(store.add_tenant(&arguments.name, arguments.apply(DEFAULT_CAPS, flags.memory))?)
        }
        Action::Rotate { name } => show_token(store.rotate_token(find(&name)?.id)?),
        Action::List => show_tenants(&store, store.tenants()?, flags),
        Action::Set(arguments) => {
            let tenant = find(&arguments.name)?;
            store.set_caps(tenant.id, arguments.apply(tenant.caps, flags.memory))?;
            show_tenants(&store, vec![find(&arguments.name)?], flags)
        }
        Action::Remove { name } => {
            let id = find(&name)?.id;
            store.remove_tenant(id)?;
            to_stderr(&format!(
                "{name} is removed. Any files of it stay in {} until you delete them.",
                layout.tenant(id).display()
            ));
            Ok(())
        }
    }
}

/// Prints the caps and the disk usage of `tenants`, as a table or as JSON.
fn show_tenants(store: &Store, tenants: Vec<Tenant>, flags: &Flags) -> Result<()> {
    let mut accounts = Vec::new();
    for Tenant { id, name, caps } in tenants {
        accounts.push(Account { name, caps, disk_bytes: store.disk_bytes(id)?.0 });
    }
    if flags.json {
        return to_stdout(&json!({ "tenants": accounts }).to_string());
    }
    let headers = ["NAME", "MEMORY", "DEVICES", "RUNNING", "QUEUED", "HOURS", "DISK", "SEES NAMES"];
    to_stdout(&table(headers, accounts.iter().map(table_row)))
}

fn table_row(Account { name, caps, disk_bytes }: &Account) -> [String; 8] {
    [
        name.clone(),
        Bytes(caps.memory_bytes).to_string(),
        caps.devices.to_string(),
        caps.running.to_string(),
        caps.queued.to_string(),
        caps.hours.to_string(),
        format!("{} of {}", Bytes(*disk_bytes), Bytes(caps.disk_bytes)),
        caps.sees_names.to_string(),
    ]
}

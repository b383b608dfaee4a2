//! The nodes of a cluster.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use serde_json::{Value, json};

use super::api::Path;
use super::client::Client;
use super::output::{Column, cell, items, number, print_json, print_pairs, print_rows};
use crate::cli::stdout::print;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

const NODE_COLUMNS: &[Column] = &[
    ("NODE", "name"),
    ("ADDRESS", "address"),
    ("STATE", "state"),
    ("CORES", "cores"),
    ("GROUPS HELD", "groups_held"),
    ("GROUPS LED", "groups_led"),
    ("QUEUES LED", "queues_led"),
    ("ONE-COPY QUEUES", "one_copy_queues"),
];

const QUEUE_COLUMNS: &[Column] = &[
    ("VHOST", "vhost"),
    ("NAME", "name"),
    ("TYPE", "type"),
    ("DURABLE", "durable"),
    ("MESSAGES", "messages"),
];

#[derive(Subcommand)]
pub enum Cluster {
    /// Show the nodes, and how many queues lack a leader or a copy
    Status,
    /// Have other nodes lead in a node's place, until it starts again or `rebalance`
    Drain(Target),
    /// Take a node out for good, and restore its copies on the others
    Remove {
        #[command(flatten)]
        target: Target,
        /// Do not ask, even if queues that have no other copy are deleted with it
        #[arg(long, short)]
        yes: bool,
    },
    /// End every drain, and even out copies and leaders
    Rebalance(Waiting),
}

#[derive(clap::Args)]
pub struct Target {
    /// Such as mq1 or rabbit@mq1
    node: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(clap::Args)]
pub struct Waiting {
    /// Return once the cluster has the order, and do not wait until it is carried out
    #[arg(long)]
    no_wait: bool,
}

fn fetch(client: &Client) -> Result<Value> {
    client.api.get(Path::new("cluster"))
}

fn node_named<'a>(cluster: &'a Value, wanted: &str) -> Option<&'a Value> {
    let is_meant = |name: &str| name == wanted || name.split('@').nth(1) == Some(wanted);
    items(&cluster["nodes"]).iter().find(|it| it["name"].as_str().is_some_and(is_meant))
}

impl Target {
    /// The node's full name.
    fn find(&self, cluster: &Value) -> Result<String> {
        let node = node_named(cluster, &self.node).with_context(|| {
            let names =
                Value::from_iter(items(&cluster["nodes"]).iter().map(|it| it["name"].clone()));
            format!("the cluster has no node {:?}, but {}", self.node, cell(&names))
        })?;
        Ok(cell(&node["name"]))
    }
}

impl Waiting {
    /// Says what is `pending` whenever that changes, until nothing is.
    fn until(
        &self,
        client: &Client,
        done: &str,
        pending: impl Fn(&Value) -> Result<Option<String>>,
    ) -> Result<()> {
        let mut said = String::new();
        loop {
            let cluster = fetch(client)?;
            let Some(state) = pending(&cluster)? else {
                return report(client, &cluster, done);
            };
            if self.no_wait {
                return report(client, &cluster, &state);
            } else if state != said {
                eprintln!("{state}");
                said = state;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn report(client: &Client, cluster: &Value, text: &str) -> Result<()> {
    if client.json { print_json(cluster) } else { print(|out| writeln!(out, "{text}")) }
}

fn status(client: &Client) -> Result<()> {
    let cluster = fetch(client)?;
    if client.json {
        return print_json(&cluster);
    }
    print_rows(items(&cluster["nodes"]), NODE_COLUMNS)?;
    print(|out| writeln!(out))?;
    let leader = items(&cluster["nodes"]).iter().find(|it| it["leads_catalog"] == true);
    let counts = |of: &Value| {
        let [all, leaderless, short] =
            ["total", "without_leader", "lacking_copy"].map(|it| &of[it]);
        format!("{all}: {leaderless} without a leader, {short} lacking a copy")
    };
    print_pairs([
        ("cluster", cell(&cluster["name"])),
        ("seen from", cell(&cluster["node"])),
        ("catalog leader", leader.map_or("none".into(), |it| cell(&it["name"]))),
        ("copies", cell(&cluster["copies"])),
        ("groups", counts(&cluster["groups"])),
        ("queues", counts(&cluster["queues"])),
    ])
}

fn drain(client: &Client, target: &Target) -> Result<()> {
    let name = target.find(&fetch(client)?)?;
    client.api.post(Path::new("cluster/nodes").name(&name).name("drain"), json!({}))?;
    target.waiting.until(client, &format!("{name} leads nothing"), |cluster| {
        let node = node_named(cluster, &name).context("the node has been removed")?;
        ensure!(node["state"] != "running", "the drain has ended: by a rebalance, or a restart");
        let mut all = items(&cluster["nodes"]).iter();
        ensure!(
            all.any(|it| it["state"] == "running"),
            "no other node can lead, as all are down or drained; `leveret cluster rebalance` ends the drains"
        );
        let (led, moving) = (number(&node["groups_led"]), number(&cluster["groups"]["moving_leader"]));
        let catalog = if node["leads_catalog"] == true { ", and the catalog" } else { "" };
        Ok((led + moving > 0 || !catalog.is_empty())
            .then(|| format!("groups to hand over: {}{catalog}", led.max(moving))))
    })
}

fn confirm(name: &str) -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "nothing was changed; add --yes to remove {name}");
    eprint!("Remove {name} for good? [y/N] ");
    let line = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    if !["y", "yes"].contains(&&*line.trim().to_ascii_lowercase()) {
        bail!("nothing was changed");
    }
    Ok(())
}

fn remove(client: &Client, target: &Target, is_confirmed: bool) -> Result<()> {
    let cluster = fetch(client)?;
    let name = target.find(&cluster)?;
    ensure!(
        cluster["node"] != *name || target.waiting.no_wait,
        "{name} is the node that answers, and cannot report its own end; give the --url of another, or --no-wait"
    );
    let path = || Path::new("cluster/nodes").name(&name);
    let queues: Vec<Value> = client.api.get(path().name("queues"))?;
    if !queues.is_empty() {
        eprintln!("Queues that have no other copy, and are deleted with {name}: {}", queues.len());
        if !client.json {
            print_rows(&queues, QUEUE_COLUMNS)?;
        }
    }
    let stays = |it: &&Value| it["name"] != *name && it["state"] != "leaving";
    let left = items(&cluster["nodes"]).iter().filter(stays).count() as u64;
    if left < number(&cluster["copies"]) {
        eprintln!(
            "The nodes that stay can hold only {left} of a queue's {} copies.",
            cluster["copies"]
        );
    }
    if !is_confirmed {
        confirm(&name)?;
    }
    // Whoever has been shown no queue has agreed to lose none.
    let deletes = is_confirmed || !queues.is_empty();
    client.api.delete(path().query("delete-queues", &deletes.to_string()))?;
    target.waiting.until(client, &format!("{name} is removed"), |cluster| {
        let held = node_named(cluster, &name).map(|it| number(&it["groups_held"]));
        Ok(held.map(|held| format!("groups whose copies are still to move: {held}")))
    })
}

fn rebalance(client: &Client, waiting: &Waiting) -> Result<()> {
    fetch(client)?;
    client.api.post(Path::new("rebalance/queues"), json!({}))?;
    waiting.until(client, "copies and leaders are in their places", |cluster| {
        let [copies, leaders] =
            ["moving_copies", "moving_leader"].map(|it| number(&cluster["groups"][it]));
        Ok((copies + leaders > 0)
            .then(|| format!("groups whose copies move: {copies}, whose leader moves: {leaders}")))
    })
}

impl Cluster {
    pub(super) fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Status => status(client),
            Self::Drain(target) => drain(client, &target),
            Self::Remove { target, yes } => remove(client, &target, yes),
            Self::Rebalance(waiting) => rebalance(client, &waiting),
        }
    }
}

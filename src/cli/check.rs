//! `leveret check`.

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::data_dir::DataDir;
use crate::base::ids::QueueId;
use crate::catalog::Catalog;
use crate::runtime::DataFolder;
use crate::store::{self, Fault, Findings, Tally};
use crate::topology::{Change, Entity, QueueDef};

const REFILL: &str = "empty the folder and start the node, and the others refill it";

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    data: DataDir,
    /// Set damaged records aside, keep all else, and say what was lost
    #[arg(long)]
    repair: bool,
}

pub(super) fn run(arguments: Arguments) -> Result<ExitCode> {
    let path = arguments.data.path()?;
    let folder = match arguments.repair {
        true => DataFolder::open_to_repair(&path)?,
        false => DataFolder::open_to_read(&path)?,
    };
    let mut out = io::stdout().lock();
    if examine(&folder, arguments.repair.then_some(&path), &mut out)? {
        return Ok(ExitCode::SUCCESS);
    }
    let (catalog, _) = Catalog::open(&mut folder.catalog_copy()?, 1, &Default::default())?;
    match catalog.is_member() {
        true => writeln!(out, "Nothing was changed. To mend a node of a cluster, {REFILL}.")?,
        false => {
            writeln!(out, "Nothing was changed. `leveret check --repair` keeps all that is sound.")?
        }
    }
    Ok(ExitCode::FAILURE)
}

/// Reports on a folder, and returns whether it is sound now. With `repaired_root`, it is repaired,
/// and the report gives that as its path.
pub(super) fn examine(
    folder: &DataFolder,
    repaired_root: Option<&Path>,
    out: &mut impl io::Write,
) -> Result<bool> {
    let (path, mut stored) = (folder.root(), folder.catalog_copy()?);
    let (catalog, topology) = Catalog::open(&mut stored, 1, &Default::default())
        .with_context(|| format!("cannot load the catalog in {}", path.display()))?;
    ensure!(
        repaired_root.is_none() || !catalog.is_member(),
        "{} belongs to a node of a cluster, and a repaired copy must not vote; {REFILL}",
        path.display()
    );
    let findings = store::check(&mut &*folder, |queue| catalog.placement(queue))
        .with_context(|| format!("cannot check {}", path.display()))?;
    let queues = topology.iter().filter_map(|change| match change {
        Change::Add(Entity::Queue(def)) => Some(&**def),
        _ => None,
    });
    let mut report = String::new();
    describe(&findings, queues.collect(), &mut report)?;
    if let Some(fault) = stored.fault() {
        writeln!(report, "{fault}. The catalog's other copy is sound, so nothing of it is lost.")?;
    }

    write!(out, "{report}")?;
    if repaired_root.is_some() && stored.fault().is_some() {
        folder.mend_catalog()?;
        writeln!(out, "Mended the catalog.")?;
    }
    if findings.faults.is_empty() && stored.fault().is_none() {
        writeln!(out, "No damage found.")?;
    } else if let Some(root) = repaired_root {
        if !findings.faults.is_empty() {
            store::repair(&mut &*folder, findings, &report).context("cannot repair the folder")?;
            let aside = root.join(folder.aside().strip_prefix(path)?);
            writeln!(
                out,
                "Repaired. The damaged bytes and this report are in {}.",
                aside.display()
            )?;
        }
    } else {
        return Ok(false);
    }
    Ok(true)
}

fn describe(findings: &Findings, mut queues: Vec<&QueueDef>, out: &mut String) -> fmt::Result {
    let mut tallies: BTreeMap<QueueId, Vec<Tally>> = BTreeMap::new();
    findings.tallies().for_each(|tally| tallies.entry(tally.log.queue).or_default().push(tally));
    queues.sort_by_key(|def| (&def.vhost[..], &def.name[..]));
    for def in queues {
        describe_queue(def, &tallies.remove(&def.id).unwrap_or_default(), out)?;
    }
    for Fault { damage, bytes } in &findings.faults {
        match bytes {
            0 => writeln!(out, "{damage}")?,
            _ => writeln!(out, "{damage} ({bytes} bytes)")?,
        }
    }
    if findings.has_journal_damage {
        out.push_str(
            "A journal is damaged. If acknowledgements went with it, their messages count as \
             sound again, or as lost where their segment had been removed.\n",
        );
    }
    if findings.has_unknown_loss {
        out.push_str(
            "Nothing tells all that the damaged part held, so more messages may be lost than \
             are listed.\n",
        );
    }
    Ok(())
}

fn describe_queue(def: &QueueDef, lanes: &[Tally], out: &mut String) -> fmt::Result {
    let kind = if def.hidden_queue_of.is_some() { "delayed exchange" } else { "queue" };
    let sound: u64 = lanes.iter().map(|lane| lane.sound).sum();
    let [name, vhost] = [&def.name, &def.vhost].map(|name| String::from_utf8_lossy(name));
    writeln!(out, "{kind} {name:?} in vhost {vhost:?}: {}", messages(sound))?;
    for lane in lanes {
        let of_lane = match lanes.len() {
            1 => String::new(),
            _ => format!(" of lane {}", lane.log.lane.0),
        };
        for places in &lane.lost {
            let (count, first, last) = (places.end - places.start, places.start, places.end - 1);
            let count = messages(count);
            writeln!(out, "  lost {count}: places {first} to {last} from the head{of_lane}")?;
        }
        if lane.is_rebuilt {
            writeln!(out, "  the index{of_lane} is lost: every message that was found is counted")?;
        }
    }
    Ok(())
}

fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

//! What a workload runs against: a broker at a URI, or something started here for one run.

use anyhow::Result;

use crate::protocol::amqp091::client::Address;

#[derive(Clone)]
pub enum TargetKind {
    Remote { nodes: Vec<Address>, pid: Option<u32> },
    Leveret,
    Relay,
    Disk,
}

#[derive(Clone)]
pub struct BenchTarget {
    /// Without one, the broker's own name is used.
    pub name: Option<String>,
    pub kind: TargetKind,
}

impl BenchTarget {
    /// A URI takes the next of `pids`.
    pub fn parse(text: &str, pids: &mut impl Iterator<Item = u32>) -> Result<Self> {
        let named = text.split_once('=').filter(|(name, _)| !name.contains([':', '/', '@']));
        let (name, text) = named.map_or((None, text), |(name, text)| (Some(name), text));
        let kind = match text {
            "leveret" => TargetKind::Leveret,
            "relay" => TargetKind::Relay,
            "disk" => TargetKind::Disk,
            uris => TargetKind::Remote { nodes: Address::parse_list(uris)?, pid: pids.next() },
        };
        let is_remote = matches!(kind, TargetKind::Remote { .. });
        Ok(Self { name: name.or((!is_remote).then_some(text)).map(String::from), kind })
    }
}

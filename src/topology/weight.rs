//! About how much memory a definition takes, which is also a measure of the time to apply it.

use super::{BindingDef, Change, Entity};

/// A node of a topic exchange's trie, and a term of a headers exchange, with their tables' slack.
const NODE_BYTES: usize = 96;
const TERM_BYTES: usize = 160;

impl BindingDef {
    /// The most that any type of exchange keeps for it.
    fn routing_bytes(&self) -> usize {
        // Each word before a `#` is a node. Other words share one, unless patterns part there.
        let before_hash = self.key.iter().rposition(|&byte| byte == b'#').unwrap_or(0);
        let nodes = 1 + self.key[..before_hash].iter().filter(|&&byte| byte == b'.').count();
        let arguments = self.arguments.as_table();
        let terms = 2 * arguments.iter().count();
        nodes * NODE_BYTES + terms * TERM_BYTES + self.key.len() + arguments.as_bytes().len()
    }
}

impl Entity {
    /// With this many replicas. Zero for what only an operator can define.
    pub fn weight_bytes(&self, replicas: usize) -> usize {
        let (shared, each) = match self {
            Self::Queue(def) => {
                (1200 + def.name.len() + 2 * def.arguments.as_table().as_bytes().len(), 80)
            }
            Self::Exchange(def) => {
                let arguments = def.arguments.as_table().as_bytes().len();
                (400 + def.name.len() + arguments, 280 + arguments)
            }
            Self::Binding(def) => {
                let arguments = def.arguments.as_table().as_bytes().len();
                (300 + def.key.len() + arguments, def.routing_bytes())
            }
            _ => (0, 0),
        };
        shared + replicas * each
    }
}

impl Change {
    /// What it costs a shard to apply.
    pub fn weight_bytes(&self) -> usize {
        let (Self::Add(entity) | Self::Remove(entity) | Self::Replace { new: entity, .. }) = self;
        match entity.weight_bytes(1) {
            // A change of rights may take a visit to every connection.
            0 => 4096,
            bytes => bytes,
        }
    }
}

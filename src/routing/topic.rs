//! The topic exchange: a trie of dotted patterns, where `*` is one word and `#` any number.
//!
//! A route reads the key once, and keeps the set of nodes that match the words so far. So it
//! meets each node at most once for each word, however many `#` a pattern has.

use std::mem;

use hashbrown::DefaultHashBuilder;
use slab::Slab;

use super::scratch::{Marks, Scratch, Union};
use super::targets::Targets;
use super::{Text, hash_below};
use crate::base::incremental::IncrementalTable;
use crate::base::limits::ROUTE_STEPS_MAX;
type NodeId = u32;

/// What it costs to try a word on a node.
const NODE_STEPS: usize = 4;

const ROOT: NodeId = 0;
/// The root is nobody's child, so its id is free to mean that there is none.
const NO_CHILD: NodeId = ROOT;

pub(super) struct Topic<T> {
    /// Every node but the root has targets or children.
    nodes: Slab<Node<T>>,
    /// The nodes that are not wildcards, by parent and first word.
    literals: IncrementalTable<NodeId>,
    hasher: DefaultHashBuilder,
}

struct Node<T> {
    /// The word that leads here. In a leaf, the rest of the pattern may follow as its tail, in
    /// which only the last word may be `#`. Most patterns therefore cost one node.
    label: Text,
    parent: NodeId,
    star: NodeId,
    hash: NodeId,
    literal_children: u32,
    targets: Targets<T>,
}

impl<T> Node<T> {
    fn new(parent: NodeId, label: &[u8]) -> Self {
        Self {
            label: Text::from_slice(label),
            parent,
            star: NO_CHILD,
            hash: NO_CHILD,
            literal_children: 0,
            targets: Targets::None,
        }
    }

    fn has_children(&self) -> bool {
        self.star != NO_CHILD || self.hash != NO_CHILD || self.literal_children > 0
    }

    fn edge_hash(&self, hasher: &DefaultHashBuilder) -> u64 {
        hash_below(hasher, self.parent, split_word(&self.label).0)
    }
}

/// The words that are left of a key or a pattern. `Some(b"")` is one empty word.
type Words<'a> = Option<&'a [u8]>;

/// The empty key has no words at all.
#[inline]
fn words(key: &[u8]) -> Words<'_> {
    (!key.is_empty()).then_some(key)
}

#[inline]
fn split_word(text: &[u8]) -> (&[u8], Words<'_>) {
    match text.iter().position(|&byte| byte == b'.') {
        Some(dot) => (&text[..dot], Some(&text[dot + 1..])),
        None => (text, None),
    }
}

fn can_be_label(text: &[u8]) -> bool {
    text.rsplit(|&byte| byte == b'.').skip(1).all(|word| word != b"#")
}

#[inline]
fn tail_matches(tail: &[u8], mut key: Words) -> bool {
    for expected in tail.split(|&byte| byte == b'.') {
        if expected == b"#" {
            return true;
        }
        let Some((word, rest)) = key.map(split_word) else { return false };
        if expected != b"*" && expected != word {
            return false;
        }
        key = rest;
    }
    key.is_none()
}

impl<T: Copy + Ord> Topic<T> {
    pub(super) fn new() -> Self {
        let mut nodes = Slab::with_capacity(1);
        nodes.insert(Node::new(ROOT, b""));
        Self { nodes, literals: IncrementalTable::default(), hasher: DefaultHashBuilder::default() }
    }

    pub(super) fn bind(&mut self, pattern: &[u8], target: T) {
        let (mut id, mut left) = (ROOT, words(pattern));
        while let Some(text) = left {
            let (word, rest) = split_word(text);
            (id, left) = match self.child(id, word) {
                Some(child) if *self.node(child).label == *text => (child, None),
                Some(child) => {
                    self.push_tail_down(child);
                    (child, rest)
                }
                None if can_be_label(text) => (self.add_child(id, text), None),
                None => (self.add_child(id, word), rest),
            };
        }
        self.node_mut(id).targets.add(target);
    }

    pub(super) fn unbind(&mut self, pattern: &[u8], target: T) {
        let (mut id, mut left) = (ROOT, words(pattern));
        while let Some(text) = left {
            let (word, rest) = split_word(text);
            id = self.child(id, word).expect("the pattern is bound");
            left = rest.filter(|_| *self.node(id).label != *text);
        }
        self.node_mut(id).targets.remove(target);
        while self.node(id).targets.is_empty() && !self.node(id).has_children() {
            if id == ROOT {
                *self = Self::new();
                return;
            }
            id = self.remove_leaf(id);
        }
    }

    pub(super) fn route<'r>(&'r self, key: &[u8], scratch: &'r mut Scratch<T>) -> &'r [T] {
        // `current` holds the nodes that match exactly the words read. `matching_rest` holds those
        // that match to the end: each `#` reached, and each leaf whose tail fits the rest.
        let Scratch { steps, marks: matching_rest, lists: [current, next], merged, .. } = scratch;
        let (mut current, mut next) = (current, next);
        matching_rest.reset(self.nodes.capacity());
        current.clear();
        self.arrive(ROOT, current, matching_rest);

        // Each key has the whole allowance here, so a count that was not reset changes no result.
        let (mut left, mut tries) = (words(key), 0);
        while let Some((word, rest)) = left.map(split_word) {
            next.clear();
            let lasting_before = matching_rest.members().len();
            tries += current.len() + lasting_before;
            if tries > ROUTE_STEPS_MAX / NODE_STEPS {
                break;
            }
            for &id in current.iter() {
                self.step(id, word, rest, next, matching_rest);
            }
            for index in 0..lasting_before {
                self.step(matching_rest.members()[index], word, rest, next, matching_rest);
            }
            mem::swap(&mut current, &mut next);
            left = rest;
        }

        *steps += NODE_STEPS * tries;
        let mut union = Union::new(merged);
        for &id in current.iter().chain(matching_rest.members()) {
            union.add(&self.node(id).targets);
        }
        union.finish(steps)
    }

    /// Follows the edges from a node that take `word`.
    #[inline(always)]
    fn step(
        &self,
        id: NodeId,
        word: &[u8],
        rest: Words,
        next: &mut Vec<u32>,
        matching_rest: &mut Marks,
    ) {
        let node = self.node(id);
        if node.star != NO_CHILD {
            self.enter(node.star, 1, rest, next, matching_rest);
        }
        if node.literal_children > 0
            && let Some(child) = self.literal_child(id, word)
        {
            self.enter(child, word.len(), rest, next, matching_rest);
        }
    }

    /// Takes a node whose first word, of `bytes` bytes, matched. A tail is decided at once.
    #[inline(always)]
    fn enter(
        &self,
        id: NodeId,
        bytes: usize,
        rest: Words,
        next: &mut Vec<u32>,
        matching_rest: &mut Marks,
    ) {
        match self.node(id).label.get(bytes + 1..) {
            None => self.arrive(id, next, matching_rest),
            Some(tail) if tail_matches(tail, rest) => _ = matching_rest.insert(id),
            Some(_) => {}
        }
    }

    /// Adds a node that matches the words read, and each `#` below it, which needs no word.
    #[inline(always)]
    fn arrive(&self, id: NodeId, matching: &mut Vec<u32>, matching_rest: &mut Marks) {
        matching.push(id);
        let mut hash = self.node(id).hash;
        while hash != NO_CHILD && matching_rest.insert(hash) {
            hash = self.node(hash).hash;
        }
    }

    #[inline(always)]
    fn literal_child(&self, parent: NodeId, word: &[u8]) -> Option<NodeId> {
        let is_edge = |&id: &NodeId| {
            let node = self.node(id);
            node.parent == parent && matches!(node.label.strip_prefix(word), Some([] | [b'.', ..]))
        };
        self.literals.find(hash_below(&self.hasher, parent, word), is_edge).copied()
    }

    /// The child for a word of a pattern.
    fn child(&self, parent: NodeId, word: &[u8]) -> Option<NodeId> {
        let wildcard = match word {
            b"*" => self.node(parent).star,
            b"#" => self.node(parent).hash,
            _ => return self.literal_child(parent, word),
        };
        (wildcard != NO_CHILD).then_some(wildcard)
    }

    fn add_child(&mut self, parent: NodeId, label: &[u8]) -> NodeId {
        let id = self.nodes.insert(Node::new(parent, label));
        let id = NodeId::try_from(id).expect("memory ends before node ids do");
        match split_word(label).0 {
            b"*" => self.node_mut(parent).star = id,
            b"#" => self.node_mut(parent).hash = id,
            _ => {
                self.node_mut(parent).literal_children += 1;
                let hash = |&id: &NodeId| self.nodes[id as usize].edge_hash(&self.hasher);
                self.literals.insert(id, hash);
            }
        }
        id
    }

    /// Moves a node's tail, if it has one, to a new child, so that another pattern can share it.
    fn push_tail_down(&mut self, id: NodeId) {
        let label = self.node(id).label.clone();
        if let (word, Some(tail)) = split_word(&label) {
            self.node_mut(id).label = Text::from_slice(word);
            let child = self.add_child(id, tail);
            self.node_mut(child).targets = mem::take(&mut self.node_mut(id).targets);
        }
    }

    /// Returns the leaf's parent.
    fn remove_leaf(&mut self, id: NodeId) -> NodeId {
        let leaf = self.nodes.remove(id as usize);
        let parent = self.node_mut(leaf.parent);
        match split_word(&leaf.label).0 {
            b"*" => parent.star = NO_CHILD,
            b"#" => parent.hash = NO_CHILD,
            _ => {
                parent.literal_children -= 1;
                let hash = |&id: &NodeId| self.nodes[id as usize].edge_hash(&self.hasher);
                let edge = self.literals.remove(leaf.edge_hash(&self.hasher), |&it| it == id, hash);
                edge.expect("a literal node has an edge");
            }
        }
        leaf.parent
    }

    #[inline(always)]
    fn node(&self, id: NodeId) -> &Node<T> {
        self.nodes.get(id as usize).expect("the node exists")
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node<T> {
        &mut self.nodes[id as usize]
    }
}

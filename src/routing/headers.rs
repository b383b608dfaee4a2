//! The headers exchange: a message has all, or any, of the headers that a binding names.
//!
//! Each distinct condition is a term, found by hashing. A route looks up the terms that the
//! message meets, and considers only the bindings that hang on those.

use hashbrown::DefaultHashBuilder;
use slab::Slab;
use smallvec::SmallVec;

use super::operand::{Class, with_operand};
use super::scratch::{Scratch, Union};
use super::targets::Targets;
use super::{Text, hash_below, is_sparse};
use crate::base::error::{Error, ErrorKind};
use crate::base::incremental::{IncrementalMap, IncrementalTable};
use crate::message::{Table, Value};

/// What a binding's `x-match` asks for.
#[derive(Clone, Copy)]
pub(super) struct Mode {
    pub needs_all: bool,
    reads_x_headers: bool,
}

impl Mode {
    pub(super) fn parse(arguments: Table) -> Result<Self, Error> {
        let (needs_all, reads_x_headers) = match arguments.get("x-match") {
            None | Some(Value::String(b"all")) => (true, false),
            Some(Value::String(b"any")) => (false, false),
            Some(Value::String(b"all-with-x")) => (true, true),
            Some(Value::String(b"any-with-x")) => (false, true),
            Some(other @ Value::String(_)) => {
                return Err(ErrorKind::PreconditionFailed.because(format_args!(
                    "Invalid x-match field value <<\"{other}\">>; \
                     expected all, any, all-with-x, or any-with-x"
                )));
            }
            Some(other) => {
                return Err(ErrorKind::PreconditionFailed.because(format_args!(
                    "Invalid x-match field type {} (value {other}); expected longstr",
                    other.type_name()
                )));
            }
        };
        Ok(Self { needs_all, reads_x_headers })
    }

    pub(super) fn reads(self, name: &[u8]) -> bool {
        name != b"x-match" && (self.reads_x_headers || !name.starts_with(b"x-"))
    }
}

type TermId = u32;
/// Ascending, each once.
type TermIds = SmallVec<[TermId; 4]>;

const NO_TERM: TermId = TermId::MAX;

/// That a header is present, or that it has a certain value.
struct Term<T> {
    /// For a value, the term for its header's presence. Otherwise `NO_TERM`.
    header: TermId,
    class: Class,
    /// The header's name, or the value.
    bytes: Text,
    /// The bindings that ask for this term, and the terms whose `header` it is. Never zero
    /// between two calls.
    uses: u32,
    /// The bindings for which this term is enough.
    targets: Targets<T>,
    /// The rules of which this was the rarest term when they were made.
    rules: Vec<Rule<T>>,
}

impl<T> Term<T> {
    fn hash(&self, hasher: &DefaultHashBuilder) -> u64 {
        hash_below(hasher, self.header, &self.bytes)
    }
}

/// The bindings that need the same two or more terms.
struct Rule<T> {
    terms: TermIds,
    targets: Targets<T>,
}

pub(super) struct Headers<T> {
    terms: Slab<Term<T>>,
    /// Every term, by header and bytes.
    index: IncrementalTable<TermId>,
    hasher: DefaultHashBuilder,
    /// The term that holds each rule, and the rule's position there.
    places: IncrementalMap<TermIds, (TermId, usize)>,
    /// The bindings that need all of no terms.
    unconditional: Targets<T>,
}

impl<T: Copy + Ord> Headers<T> {
    pub(super) fn new() -> Self {
        Self {
            terms: Slab::new(),
            index: IncrementalTable::default(),
            hasher: DefaultHashBuilder::default(),
            places: IncrementalMap::default(),
            unconditional: Targets::None,
        }
    }

    pub(super) fn bind(&mut self, arguments: Table, target: T) {
        let (mode, ids) = self.conditions(arguments);
        ids.iter().for_each(|&id| self.term_mut(id).uses += 1);
        match ids.len() {
            0 if mode.needs_all => self.unconditional.add(target),
            2.. if mode.needs_all => self.add_to_rule(ids, target),
            _ => ids.iter().for_each(|&id| self.term_mut(id).targets.add(target)),
        }
    }

    pub(super) fn unbind(&mut self, arguments: Table, target: T) {
        let (mode, ids) = self.conditions(arguments);
        match ids.len() {
            0 if mode.needs_all => self.unconditional.remove(target),
            2.. if mode.needs_all => self.remove_from_rule(&ids, target),
            _ => ids.iter().for_each(|&id| self.term_mut(id).targets.remove(target)),
        }
        ids.iter().for_each(|&id| self.release(id));
    }

    pub(super) fn route<'r>(&'r self, headers: Table, scratch: &'r mut Scratch<T>) -> &'r [T] {
        let Scratch { steps, marks: met, lists: [names, values], merged, .. } = scratch;
        names.clear();
        values.clear();
        *steps += headers.as_bytes().len();
        for (name, value) in headers.iter() {
            if let Some(header) = self.find(NO_TERM, Class::Text, name) {
                let value = with_operand(value, |class, bytes| self.find(header, class, bytes));
                names.push(header);
                values.push(value.unwrap_or(NO_TERM));
            }
        }
        // Backwards, since of two headers with one name the last counts.
        met.reset(self.terms.capacity());
        for (&header, &value) in names.iter().zip(values.iter()).rev() {
            if met.insert(header) && value != NO_TERM {
                met.insert(value);
            }
        }

        let mut union = Union::new(merged);
        union.add(&self.unconditional);
        for &id in met.members() {
            let term = self.term(id);
            union.add(&term.targets);
            *steps += term.rules.len();
            for rule in &term.rules {
                if rule.terms.iter().all(|&id| met.contains(id)) {
                    union.add(&rule.targets);
                }
            }
        }
        union.finish(steps)
    }

    /// The terms of a binding. Those that are new are made, and the caller must use them.
    fn conditions(&mut self, arguments: Table) -> (Mode, TermIds) {
        let mode = Mode::parse(arguments).expect("the binding was checked");
        let mut ids = TermIds::new();
        for (name, value) in arguments.iter().filter(|(name, _)| mode.reads(name)) {
            let header = self.intern(NO_TERM, Class::Text, name);
            ids.push(match value {
                Value::Void => header,
                _ => with_operand(value, |class, bytes| self.intern(header, class, bytes)),
            });
        }
        ids.sort_unstable();
        ids.dedup();
        (mode, ids)
    }

    fn add_to_rule(&mut self, ids: TermIds, target: T) {
        let terms = &mut self.terms;
        let (anchor, position) = self.places.get(&ids).copied().unwrap_or_else(|| {
            let rarest = ids.iter().min_by_key(|&&id| terms[id as usize].uses);
            let anchor = *rarest.expect("a rule has terms");
            let rules = &mut terms[anchor as usize].rules;
            if rules.is_empty() {
                // The rarest term seldom gets a second rule.
                rules.reserve_exact(1);
            }
            rules.push(Rule { terms: ids.clone(), targets: Targets::None });
            (anchor, rules.len() - 1)
        });
        self.places.insert(ids, (anchor, position));
        self.term_mut(anchor).rules[position].targets.add(target);
    }

    fn remove_from_rule(&mut self, ids: &TermIds, target: T) {
        let (anchor, position) = *self.places.get(ids).expect("the rule is bound");
        let rules = &mut self.terms[anchor as usize].rules;
        rules[position].targets.remove(target);
        if !rules[position].targets.is_empty() {
            return;
        }
        rules.swap_remove(position);
        if let Some(moved) = rules.get(position) {
            self.places.insert(moved.terms.clone(), (anchor, position));
        }
        self.places.remove(ids);
        if is_sparse(rules.len(), rules.capacity()) {
            rules.shrink_to_fit();
        }
    }

    #[inline(always)]
    fn find(&self, header: TermId, class: Class, bytes: &[u8]) -> Option<TermId> {
        let is_it = |&id: &TermId| {
            let term = self.term(id);
            term.header == header && term.class == class && *term.bytes == *bytes
        };
        self.index.find(hash_below(&self.hasher, header, bytes), is_it).copied()
    }

    fn intern(&mut self, header: TermId, class: Class, bytes: &[u8]) -> TermId {
        if let Some(id) = self.find(header, class, bytes) {
            return id;
        }
        if header != NO_TERM {
            self.term_mut(header).uses += 1;
        }
        let bytes = Text::from_slice(bytes);
        let term = Term { header, class, bytes, uses: 0, targets: Targets::None, rules: vec![] };
        let id = TermId::try_from(self.terms.insert(term)).expect("memory ends before ids do");
        let hash = |&id: &TermId| self.terms[id as usize].hash(&self.hasher);
        self.index.insert(id, hash);
        id
    }

    fn release(&mut self, mut id: TermId) {
        while id != NO_TERM {
            self.term_mut(id).uses -= 1;
            if self.term(id).uses > 0 {
                break;
            }
            let term = self.terms.remove(id as usize);
            let hash = |&id: &TermId| self.terms[id as usize].hash(&self.hasher);
            let entry = self.index.remove(term.hash(&self.hasher), |&it| it == id, hash);
            entry.expect("every term is indexed");
            id = term.header;
        }
        if self.terms.is_empty() {
            self.terms = Slab::new();
        }
    }

    #[inline(always)]
    fn term(&self, id: TermId) -> &Term<T> {
        self.terms.get(id as usize).expect("the term exists")
    }

    fn term_mut(&mut self, id: TermId) -> &mut Term<T> {
        &mut self.terms[id as usize]
    }
}

//! The targets of the bindings that match the same messages.

use std::slice;

use super::is_sparse;

/// A set that counts how often each target was added. Nearly all hold one, which is kept inline.
#[derive(Default)]
pub(super) enum Targets<T> {
    #[default]
    None,
    One(T),
    Many(Box<Counted<T>>),
}

pub(super) struct Counted<T> {
    /// Ascending, each once.
    targets: Vec<T>,
    /// For each target, its bindings. At least two in all.
    counts: Vec<u32>,
}

impl<T: Copy + Ord> Targets<T> {
    #[inline]
    pub(super) fn as_slice(&self) -> &[T] {
        match self {
            Self::None => &[],
            Self::One(target) => slice::from_ref(target),
            Self::Many(many) => &many.targets,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::None)
    }

    pub(super) fn add(&mut self, target: T) {
        match self {
            Self::None => *self = Self::One(target),
            Self::One(first) => {
                *self = Self::Many(Box::new(Counted { targets: vec![*first], counts: vec![1] }));
                self.add(target);
            }
            Self::Many(many) => match many.targets.binary_search(&target) {
                Ok(index) => many.counts[index] += 1,
                Err(index) => {
                    many.targets.insert(index, target);
                    many.counts.insert(index, 1);
                }
            },
        }
    }

    pub(super) fn remove(&mut self, target: T) {
        let index = self.as_slice().binary_search(&target).expect("the target is bound");
        let Self::Many(many) = self else {
            *self = Self::None;
            return;
        };
        many.counts[index] -= 1;
        if many.counts[index] == 0 {
            many.targets.remove(index);
            many.counts.remove(index);
        }
        if many.counts == [1] {
            *self = Self::One(many.targets[0]);
        } else if is_sparse(many.targets.len(), many.targets.capacity()) {
            many.targets.shrink_to_fit();
            many.counts.shrink_to_fit();
        }
    }
}

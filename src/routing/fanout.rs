//! The fanout exchange: every binding matches.

use super::targets::Targets;

pub(super) struct Fanout<T>(Targets<T>);

impl<T: Copy + Ord> Fanout<T> {
    pub(super) fn new() -> Self {
        Self(Targets::None)
    }

    pub(super) fn bind(&mut self, target: T) {
        self.0.add(target);
    }

    pub(super) fn unbind(&mut self, target: T) {
        self.0.remove(target);
    }

    #[inline]
    pub(super) fn route(&self) -> &[T] {
        self.0.as_slice()
    }
}

//! The random exchanges: each message goes to one of the targets, by chance.

use std::slice;

use super::scratch::Scratch;
use super::targets::Targets;
use crate::base::error::{Error, ErrorKind};

/// A local-random exchange takes no binding key.
pub(super) fn check_empty(key: &[u8]) -> Result<(), Error> {
    if !key.is_empty() {
        let reason =
            format!("Non empty binding '{}' key not permitted", String::from_utf8_lossy(key));
        return Err(ErrorKind::PreconditionFailed.because(reason));
    }
    Ok(())
}

pub(super) struct Random<T>(Targets<T>);

impl<T: Copy + Ord> Random<T> {
    pub(super) fn new() -> Self {
        Self(Targets::None)
    }

    pub(super) fn bind(&mut self, target: T) {
        self.0.add(target);
    }

    pub(super) fn unbind(&mut self, target: T) {
        self.0.remove(target);
    }

    pub(super) fn route(&self, scratch: &mut Scratch<T>) -> &[T] {
        match self.0.as_slice() {
            few @ ([] | [_]) => few,
            many => slice::from_ref(&many[scratch.draw(many.len())]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_target_gets_about_its_share_and_a_choice_is_noted() {
        let (mut random, scratch) = (Random::new(), &mut Scratch::default());
        random.bind(0);
        assert!(random.route(scratch) == [0] && !scratch.has_drawn);
        (1..3).for_each(|target| random.bind(target));
        let mut counts = [0; 3];
        (0..3000).for_each(|_| counts[random.route(scratch)[0]] += 1);
        assert!(counts.iter().all(|count| (900..1100).contains(count)) && scratch.has_drawn);
    }
}

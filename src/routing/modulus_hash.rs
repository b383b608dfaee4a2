//! The modulus-hash exchange: a key goes to the binding whose place is its hash, modulo their number.
//!
//! The hash is RabbitMQ's. The places go by name, so that a key keeps its queue over a restart.

use std::slice;

use super::{Binding, Text, erlang_hash, is_sparse};

/// How many of the hash's bits RabbitMQ uses.
const HASH_BITS: u32 = 27;

/// Each binding's target with its name, ascending. A target that is bound twice has two places.
pub(super) struct ModulusHash<T>(Vec<(Text, T)>);

fn place<T>(binding: Binding<T>) -> (Text, T) {
    (Text::from_slice(binding.target_name), binding.target)
}

impl<T: Copy + Ord> ModulusHash<T> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn bind(&mut self, binding: Binding<T>) {
        let place = place(binding);
        self.0.insert(self.0.partition_point(|other| *other < place), place);
    }

    pub(super) fn unbind(&mut self, binding: Binding<T>) {
        self.0.remove(self.0.binary_search(&place(binding)).expect("the target is bound"));
        if is_sparse(self.0.len(), self.0.capacity()) {
            self.0.shrink_to_fit();
        }
    }

    pub(super) fn route(&self, key: &[u8]) -> &[T] {
        let hash = erlang_hash::of_key(key) % (1 << HASH_BITS);
        (hash as usize).checked_rem(self.0.len()).map_or(&[], |at| slice::from_ref(&self.0[at].1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_where_rabbitmq_sends_them() {
        let mut exchange = ModulusHash::new();
        assert_eq!(exchange.route(b"key"), []);
        for (target_name, target) in [(b"m2", 'c'), (b"m0", 'a'), (b"m1", 'b')] {
            exchange.bind(Binding { key: b"", arguments: Default::default(), target, target_name });
        }
        let chosen = (0..24).map(|it| exchange.route(format!("key{it}").as_bytes())[0]);
        assert_eq!(String::from_iter(chosen), "cbbbcbbccccbccaccbbacacb");
    }
}
